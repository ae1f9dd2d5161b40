// Package rootfs gathers the files of an image from the build host: programs, with the shared
// libraries and data that they need to run with nothing else around them.
package rootfs

import (
	"debug/elf"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"kermo.dev/build/internal/oci"
)

// AddProgram copies the program at source to path, and its shared libraries to where the host has them.
func AddProgram(layer oci.Layer, path, source string) error {
	layer[path] = oci.Entry{Source: source, Mode: 0o755}
	file, err := elf.Open(source)
	if err != nil {
		return fmt.Errorf("reading the program %s: %w", source, err)
	}
	defer file.Close()
	for _, segment := range file.Progs {
		if segment.Type != elf.PT_INTERP {
			continue
		}
		// A position-independent program needs its loader even if it needs no library.
		name, err := io.ReadAll(segment.Open())
		if err != nil {
			return fmt.Errorf("reading the program %s: %w", source, err)
		}
		loader, _, _ := strings.Cut(string(name), "\x00")
		layer[loader] = oci.Entry{Source: loader, Mode: 0o755}
		return addLibraries(layer, source)
	}
	return nil
}

func addLibraries(layer oci.Layer, objects ...string) error {
	output, err := exec.Command("ldd", objects...).CombinedOutput()
	if err != nil || strings.Contains(string(output), "not found") {
		return fmt.Errorf("ldd cannot find the libraries of %s: %s", objects[0], output)
	}
	// A line is "NAME => PATH (ADDRESS)", or "PATH (ADDRESS)" for the loader itself.
	for line := range strings.Lines(string(output)) {
		if words := strings.Fields(line); len(words) >= 2 && filepath.IsAbs(words[len(words)-2]) {
			library := filepath.Clean(words[len(words)-2])
			layer[library] = oci.Entry{Source: library, Mode: 0o755}
		}
	}
	return nil
}

// AddTool copies the host's nft or iptables.
func AddTool(layer oci.Layer, name string) error {
	// Both turn protocol names into numbers through this table.
	layer["/etc/protocols"] = oci.Entry{Source: "/etc/protocols", Mode: 0o644}
	switch name {
	case "nft":
		return addSystemProgram(layer, "nft")
	case "iptables":
		return addIPTables(layer)
	default:
		return fmt.Errorf("unknown tool %q: want nft or iptables", name)
	}
}

func addSystemProgram(layer oci.Layer, name string) error {
	for _, folder := range []string{"/usr/sbin", "/sbin", "/usr/bin"} {
		source := filepath.Join(folder, name)
		if _, err := os.Stat(source); err == nil {
			return AddProgram(layer, "/usr/sbin/"+name, source)
		}
	}
	return fmt.Errorf("%s is not installed: run `make packages`", name)
}

// addIPTables takes the variant that drives nf_tables, with the matches and targets that it loads at run time.
func addIPTables(layer oci.Layer) error {
	const program = "xtables-nft-multi"
	if err := addSystemProgram(layer, program); err != nil {
		return err
	}
	for _, family := range []string{"iptables", "ip6tables"} {
		for _, suffix := range []string{"", "-save", "-restore"} {
			layer["/usr/sbin/"+family+suffix] = oci.Entry{Link: program}
		}
	}
	var extensions []string
	for _, pattern := range []string{"/usr/lib/*/xtables/*.so", "/usr/lib/xtables/*.so", "/usr/lib64/xtables/*.so"} {
		if extensions, _ = filepath.Glob(pattern); len(extensions) > 0 {
			break
		}
	}
	if len(extensions) == 0 {
		return fmt.Errorf("found %s, but not its xtables folder under /usr/lib", program)
	}
	for _, extension := range extensions {
		layer[extension] = oci.Entry{Source: extension, Mode: 0o644}
	}
	return addLibraries(layer, extensions...)
}
