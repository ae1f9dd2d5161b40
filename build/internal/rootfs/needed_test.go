package rootfs

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"slices"
	"testing"
)

// In conda-forge's kube-apiserver 1.34.3, the dynamic segment's header has overwritten the first section's.
func TestLibrariesAreFoundDespiteADamagedSectionTable(t *testing.T) {
	program, err := os.ReadFile("/bin/ls")
	if err != nil {
		t.Fatal(err)
	}
	open := func() *elf.File {
		file, err := elf.NewFile(bytes.NewReader(program))
		if err != nil {
			t.Fatal(err)
		}
		return file
	}
	want, err := open().ImportedLibraries()
	if err != nil || len(want) == 0 {
		t.Fatalf("the test needs a program with libraries: got %v, %v", want, err)
	}
	var header elf.Header64
	if _, err := binary.Decode(program, binary.LittleEndian, &header); err != nil {
		t.Fatal(err)
	}
	damaged := elf.Section64{Type: uint32(elf.SHT_DYNAMIC), Off: 2 * uint64(len(program)), Size: 208, Link: 208}
	if _, err := binary.Encode(program[header.Shoff:], binary.LittleEndian, damaged); err != nil {
		t.Fatal(err)
	}
	if got, err := neededLibraries(open()); err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v, want %v", got, err, want)
	}
}
