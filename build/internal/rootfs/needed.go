package rootfs

import (
	"bufio"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// neededLibraries returns the libraries that a 64-bit file is linked with. Like the loader, it reads segments only.
// File.ImportedLibraries goes by the table of sections, which a program runs without, and which is damaged in some
// that were patched after linking.
func neededLibraries(file *elf.File) (libraries []string, err error) {
	i := slices.IndexFunc(file.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_DYNAMIC })
	if i < 0 {
		return nil, nil
	}
	var names uint64 // the address of their table
	var offsets []uint64
	for entries := file.Progs[i].Open(); ; {
		var entry elf.Dyn64
		if err := binary.Read(entries, file.ByteOrder, &entry); err != nil {
			return nil, fmt.Errorf("its dynamic segment: %w", err)
		}
		switch elf.DynTag(entry.Tag) {
		case elf.DT_STRTAB:
			names = entry.Val
		case elf.DT_NEEDED:
			offsets = append(offsets, entry.Val)
		case elf.DT_NULL:
			for _, offset := range offsets {
				name, err := textAt(file, names+offset)
				if err != nil {
					return nil, fmt.Errorf("the name of a library that it needs: %w", err)
				}
				libraries = append(libraries, name)
			}
			return libraries, nil
		}
	}
}

// textAt returns the string at an address of the loaded file.
func textAt(file *elf.File, address uint64) (string, error) {
	for _, segment := range file.Progs {
		if offset := address - segment.Vaddr; segment.Type == elf.PT_LOAD && address >= segment.Vaddr && offset < segment.Filesz {
			text, err := bufio.NewReader(io.NewSectionReader(segment, int64(offset), int64(segment.Filesz-offset))).ReadString(0)
			return strings.TrimSuffix(text, "\x00"), err
		}
	}
	return "", errors.New("it lies outside the file")
}
