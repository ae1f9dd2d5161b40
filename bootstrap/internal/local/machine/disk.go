package machine

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"kermo.dev/bootstrap/internal/files"
	"kermo.dev/bootstrap/internal/service"
)

// fromHost is what the host's programs need of its /etc. Nothing else of it is lent: the host may
// be a node of some other cluster, or hold secrets.
var fromHost = []string{
	"alternatives", "group", "iproute2", "ld.so.cache", "localtime", "os-release", "passwd", "protocols", "services", "ssl/certs",
}

// Format fills a new disk. It leaves a finished one alone.
func Format(disk string, nameServer netip.Addr) error {
	machineID := filepath.Join(disk, "etc/machine-id")
	if files.Exists(machineID) {
		return nil
	}
	for _, folder := range []string{"/root", filepath.Dir(service.InitSocket)} {
		if err := os.MkdirAll(disk+folder, 0o755); err != nil {
			return err
		}
	}
	for _, name := range fromHost {
		if err := copyTree(disk, "/etc/"+name); err != nil {
			return err
		}
	}
	id := make([]byte, 16)
	rand.Read(id)
	return errors.Join(
		files.Write(filepath.Join(disk, "etc/resolv.conf"), fmt.Appendf(nil, "nameserver %s\n", nameServer), 0o644),
		files.Write(machineID, fmt.Appendf(nil, "%x\n", id), 0o444),
	)
}

func copyTree(disk, tree string) error {
	return filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case errors.Is(err, fs.ErrNotExist):
			return nil
		case err != nil:
			return err
		case entry.IsDir():
			return os.MkdirAll(disk+path, 0o755)
		case entry.Type().IsRegular():
			return files.Copy(disk+path, path)
		}
		to, err := os.Readlink(path)
		if err != nil {
			return err
		}
		return errors.Join(os.MkdirAll(filepath.Dir(disk+path), 0o755), files.Remove(disk+path), os.Symlink(to, disk+path))
	})
}
