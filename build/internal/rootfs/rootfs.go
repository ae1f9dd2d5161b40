// Package rootfs gathers the files of an image: programs, with the shared libraries and data that
// they need to run with nothing else around them. It runs none of them, so they may be another architecture's.
package rootfs

import (
	"cmp"
	"debug/elf"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"kermo.dev/build/internal/oci"
)

// Gatherer copies files into a layer, at the paths that they have in a sysroot.
type Gatherer struct {
	// Architecture is as Go and OCI name it.
	Architecture string

	machine elf.Machine
	triplet string
	sysroot string
	layer   oci.Layer
}

// For returns a gatherer for the architecture of a program.
func For(program, sysroot string, layer oci.Layer) (*Gatherer, error) {
	file, err := elf.Open(program)
	if err != nil {
		return nil, fmt.Errorf("reading the program %s: %w", program, err)
	}
	defer file.Close()
	names, known := map[elf.Machine][2]string{
		elf.EM_X86_64: {"amd64", "x86_64-linux-gnu"}, elf.EM_AARCH64: {"arm64", "aarch64-linux-gnu"},
	}[file.Machine]
	if !known {
		return nil, fmt.Errorf("%s is for %s, and not for amd64 or arm64", program, file.Machine)
	}
	return &Gatherer{Architecture: names[0], triplet: names[1], machine: file.Machine, sysroot: sysroot, layer: layer}, nil
}

// AddProgram copies the program or library at source to path, and all that it is linked with.
func (g *Gatherer) AddProgram(path, source string) error {
	if _, added := g.layer[path]; added {
		return nil
	}
	g.layer[path] = oci.Entry{Source: source, Mode: 0o755}
	file, err := elf.Open(source)
	if err != nil {
		return fmt.Errorf("reading the program %s: %w", source, err)
	}
	defer file.Close()
	if file.Machine != g.machine {
		return fmt.Errorf("%s is not for %s: name a sysroot that is", source, g.Architecture)
	}
	// A position-independent program needs its loader even if it needs no library.
	if i := slices.IndexFunc(file.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP }); i >= 0 {
		name, err := io.ReadAll(file.Progs[i].Open())
		if err != nil {
			return fmt.Errorf("reading the program %s: %w", source, err)
		}
		loader, _, _ := strings.Cut(string(name), "\x00")
		g.layer[loader] = oci.Entry{Source: cmp.Or(g.find(loader, "/", "/usr"), filepath.Join(g.sysroot, loader)), Mode: 0o755}
	}
	libraries, err := neededLibraries(file)
	if err != nil {
		return fmt.Errorf("reading the program %s: %w", source, err)
	}
	for _, library := range libraries {
		// The loader searches these by itself, with no cache.
		found := g.find(library, "/lib/"+g.triplet, "/usr/lib/"+g.triplet, "/lib64", "/usr/lib64", "/lib", "/usr/lib")
		if found == "" {
			return fmt.Errorf("%s needs %s, which is not among the libraries in %s", source, library, g.sysroot)
		}
		if err := g.AddProgram(g.inImage(found), found); err != nil {
			return err
		}
	}
	return nil
}

// find returns a file from the first of the sysroot's folders that has it, or nothing.
func (g *Gatherer) find(name string, folders ...string) string {
	for _, folder := range folders {
		path := filepath.Join(g.sysroot, folder, name)
		if _, err := os.Stat(path); err == nil {
			return path
		}
	}
	return ""
}

func (g *Gatherer) inImage(source string) string {
	return filepath.Join("/", strings.TrimPrefix(source, filepath.Clean(g.sysroot)))
}

// AddTool copies the sysroot's nft or iptables.
func (g *Gatherer) AddTool(name string) error {
	// Both turn protocol names into numbers through this table.
	g.layer["/etc/protocols"] = oci.Entry{Source: filepath.Join(g.sysroot, "/etc/protocols"), Mode: 0o644}
	switch name {
	case "nft":
		return g.addSystemProgram("nft")
	case "iptables":
		return g.addIPTables()
	default:
		return fmt.Errorf("unknown tool %q: want nft or iptables", name)
	}
}

func (g *Gatherer) addSystemProgram(name string) error {
	source := g.find(name, "/usr/sbin", "/sbin", "/usr/bin")
	if source == "" {
		return fmt.Errorf("%s is not installed in %s: run `make packages`", name, g.sysroot)
	}
	return g.AddProgram("/usr/sbin/"+name, source)
}

// addIPTables takes both variants, with the matches and targets that they load at run time. The plain names drive
// nf_tables. The proxy calls a variant by its own name to remove the rules that an earlier proxy left there.
func (g *Gatherer) addIPTables() error {
	const program = "xtables-nft-multi"
	for variant, multi := range map[string]string{"": program, "-nft": program, "-legacy": "xtables-legacy-multi"} {
		if err := g.addSystemProgram(multi); err != nil {
			return err
		}
		for _, family := range []string{"iptables", "ip6tables"} {
			for _, suffix := range []string{"", "-save", "-restore"} {
				g.layer["/usr/sbin/"+family+variant+suffix] = oci.Entry{Link: multi}
			}
		}
	}
	folder := g.find("xtables", "/usr/lib/"+g.triplet, "/usr/lib64", "/usr/lib")
	if folder == "" {
		return fmt.Errorf("found %s, but not its xtables folder under /usr/lib", program)
	}
	extensions, _ := filepath.Glob(folder + "/*.so")
	for _, extension := range extensions {
		if err := g.AddProgram(g.inImage(extension), extension); err != nil {
			return err
		}
	}
	return nil
}
