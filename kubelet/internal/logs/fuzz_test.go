package logs

import (
	"bytes"
	"testing"
)

func FuzzLines(f *testing.F) {
	f.Add([]byte("2026-01-02T03:04:05.1Z stdout P one\n2026-01-02T03:04:06Z stderr F two\n\x00\x00"), uint8(40), true)
	f.Fuzz(func(t *testing.T, log []byte, limit uint8, timestamps bool) {
		var out bytes.Buffer
		p := printer{w: &out, opts: Options{LimitBytes: int64(limit) + 1, Timestamps: timestamps}}
		for line := range bytes.Lines(log) {
			if p.print(line) != nil {
				break
			}
		}
		if out.Len() > int(limit)+1 {
			t.Errorf("%d bytes came out", out.Len())
		}
	})
}
