// Command mkimage wraps one program in a reproducible OCI image archive.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"kermo.dev/build/internal/oci"
	"kermo.dev/build/internal/rootfs"
	"kermo.dev/staging/version"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "mkimage:", err)
		os.Exit(1)
	}
}

func run() error {
	layer := oci.Layer{"/tmp": {Mode: 0o1777}, "/run": {Mode: 0o755}, "/var/run": {Link: "../run"}}
	var aliases, tools []string
	output := flag.String("o", "", "the archive to write")
	name := flag.String("name", "", "the image's name; by default localhost/kermo/ARCHIVE:"+version.Kermo)
	user := flag.String("user", "", "the UID:GID to run as; by default root")
	sysroot := flag.String("sysroot", "/", "where to take tools and libraries from; for a program of another architecture")
	flag.Func("alias", "another name for the program (repeatable)", func(alias string) error {
		aliases = append(aliases, alias)
		return nil
	})
	flag.Func("tool", "nft or iptables, to copy from the sysroot (repeatable)", func(tool string) error {
		tools = append(tools, tool)
		return nil
	})
	flag.Parse()
	if *output == "" || flag.NArg() != 1 {
		return errors.New("usage: mkimage -o ARCHIVE.tar [flags] PROGRAM")
	}
	if *name == "" {
		*name = "localhost/kermo/" + strings.TrimSuffix(filepath.Base(*output), ".tar") + ":" + version.Kermo
	}

	const folder = "/usr/local/bin/"
	program := filepath.Base(flag.Arg(0))
	for _, alias := range aliases {
		layer[folder+alias] = oci.Entry{Link: program}
	}
	files, err := rootfs.For(flag.Arg(0), *sysroot, layer)
	if err != nil {
		return err
	}
	if err := files.AddProgram(folder+program, flag.Arg(0)); err != nil {
		return err
	}
	for _, tool := range tools {
		if err := files.AddTool(tool); err != nil {
			return err
		}
	}
	image := oci.Image{Name: *name, Architecture: files.Architecture, Entrypoint: []string{folder + program}, User: *user, Files: layer}
	wrote, err := image.Write(*output)
	if wrote {
		fmt.Println("built the image", *name)
	}
	return err
}
