package configfile

import (
	"bytes"
	"fmt"
	"os"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
)

// ReadText reads a text file that is not YAML, such as a token list, and cleans it as Text does.
func ReadText(path string) ([]byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return Text(path, data)
}

// Text returns data as UTF-8 with LF line ends and no byte order mark. Errors carry name.
func Text(name string, data []byte) ([]byte, error) {
	if order, wide := utf16Order(data); wide {
		if len(data)%2 != 0 {
			return nil, fmt.Errorf("%s: the file is UTF-16 but ends in half a character; save it as UTF-8", name)
		}
		var err error
		if data, err = unicode.UTF16(order, unicode.UseBOM).NewDecoder().Bytes(data); err != nil {
			return nil, fmt.Errorf("%s: reading it as UTF-16: %w", name, err)
		}
	}
	// Files that were joined with cat have a mark at the start of later lines too.
	data = bytes.TrimLeft(data, "\uFEFF")
	for _, lineEnd := range []string{"\r\n", "\r", "\n\uFEFF"} {
		data = bytes.ReplaceAll(data, []byte(lineEnd), []byte("\n"))
	}
	data = bytes.TrimSuffix(data, []byte("\x1a")) // the end-of-file mark of DOS's copy
	number := 0
	for line := range bytes.Lines(data) {
		number++
		if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
			return nil, &Problem{File: name, Line: number, Cause: "this is not UTF-8 or UTF-16 text; save the file as UTF-8"}
		}
	}
	return data, nil
}

// utf16Order recognises UTF-16 by its mark, or by the zero half of a first ASCII character.
func utf16Order(data []byte) (order unicode.Endianness, wide bool) {
	switch {
	case len(data) < 2:
		return order, false
	case data[0] == 0xFF && data[1] == 0xFE, data[0] != 0 && data[1] == 0:
		return unicode.LittleEndian, true
	case data[0] == 0xFE && data[1] == 0xFF, data[0] == 0 && data[1] != 0:
		return unicode.BigEndian, true
	}
	return order, false
}
