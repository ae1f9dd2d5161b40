// Package logs reads and rotates the log files that the runtime writes. Each line there is
// "TIME STREAM TAG TEXT", where the tag P marks a piece of a longer line.
package logs

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"time"
)

// A fixed width keeps the text aligned.
const timeFormat = "2006-01-02T15:04:05.000000000Z07:00"

const followPoll = 100 * time.Millisecond

// Options select from a log.
type Options struct {
	Tail       int64 // negative for all lines
	LimitBytes int64 // zero for no limit
	Since      time.Time
	Timestamps bool
	// Follow, if set, keeps Copy waiting for more while it returns true. It is called whenever
	// Copy has caught up.
	Follow func() bool
}

var errLimit = errors.New("the byte limit is reached")

// Copy writes the text of the log at path to w. It follows the log across rotations.
func Copy(ctx context.Context, w io.Writer, path string, opts Options) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { f.Close() }()
	if opts.Tail >= 0 {
		if err := seekTail(f, opts.Tail); err != nil {
			return err
		}
	}
	p := printer{w: w, opts: opts}
	reader := bufio.NewReaderSize(f, 32<<10)
	var line []byte
	var next *os.File
	following := opts.Follow != nil
	for ctx.Err() == nil {
		piece, err := reader.ReadSlice('\n')
		line = append(line, piece...)
		switch {
		case err == nil:
			if err := p.print(line); errors.Is(err, errLimit) {
				return nil
			} else if err != nil {
				return err
			}
			line = line[:0]
		case errors.Is(err, bufio.ErrBufferFull):
		case !errors.Is(err, io.EOF):
			return err
		case next != nil: // the old file has been read to its end once more
			f.Close()
			f, next, line = next, nil, line[:0]
			reader.Reset(f)
		case !following:
			return nil
		default:
			// Whatever these two find, the present file is read again before it is left.
			following = opts.Follow()
			time.Sleep(followPoll)
			next = successor(f, path)
		}
	}
	if next != nil {
		next.Close()
	}
	return nil
}

// successor opens the file that has taken f's place at path, if one has.
func successor(f *os.File, path string) *os.File {
	old, oldErr := f.Stat()
	now, nowErr := os.Stat(path)
	if oldErr != nil || nowErr != nil || os.SameFile(old, now) {
		return nil
	}
	next, _ := os.Open(path) // tried again at the next poll
	return next
}

type printer struct {
	w       io.Writer
	opts    Options
	written int64
	midLine bool
}

func (p *printer) print(line []byte) error {
	fields := bytes.SplitN(line, []byte(" "), 4)
	if len(fields) < 4 {
		return nil // the torn end of a file that lost power
	}
	text, partial := fields[3], bytes.HasPrefix(fields[2], []byte("P"))
	if partial {
		text = bytes.TrimSuffix(text, []byte("\n"))
	}
	if p.opts.Timestamps || !p.opts.Since.IsZero() {
		when, err := time.Parse(time.RFC3339Nano, string(fields[0]))
		if err != nil || when.Before(p.opts.Since) {
			return nil
		}
		if p.opts.Timestamps && !p.midLine {
			text = append(when.AppendFormat(nil, timeFormat+" "), text...)
		}
	}
	p.midLine = partial
	limit := p.opts.LimitBytes
	if limit > 0 {
		text = text[:min(int64(len(text)), limit-p.written)]
	}
	n, err := p.w.Write(text)
	if p.written += int64(n); err == nil && limit > 0 && p.written == limit {
		return errLimit
	}
	return err
}

// seekTail moves to the start of the last n whole lines.
func seekTail(f *os.File, n int64) error {
	end, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	block := make([]byte, 32<<10)
	for end > 0 {
		start := max(end-int64(len(block)), 0)
		chunk := block[:end-start]
		if _, err := f.ReadAt(chunk, start); err != nil {
			return err
		}
		for i := bytes.LastIndexByte(chunk, '\n'); i >= 0; i = bytes.LastIndexByte(chunk[:i], '\n') {
			if n == 0 {
				_, err := f.Seek(start+int64(i)+1, io.SeekStart)
				return err
			}
			n--
		}
		end = start
	}
	_, err = f.Seek(0, io.SeekStart)
	return err
}
