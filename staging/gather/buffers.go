package gather

import (
	"math/bits"
	"sync"
)

// Buffers are pooled by powers of two. In one pool, every buffer would grow to what the busiest connection needs,
// and then be held by one of thousands that send a heartbeat.
const smallestClass, largestClass = 9, 18

var buffers [largestClass + 1]sync.Pool

func classOf(size int) int { return max(bits.Len(uint(max(size, 1)-1)), smallestClass) }

// extend appends data to a buffer, which may be nil, and returns the buffer that holds both.
func extend(buffer *[]byte, data []byte) *[]byte {
	switch {
	case buffer == nil:
		buffer = take(len(data))
	case len(*buffer)+len(data) > cap(*buffer):
		larger := take(len(*buffer) + len(data))
		*larger = append(*larger, *buffer...)
		recycle(buffer)
		buffer = larger
	}
	*buffer = append(*buffer, data...)
	return buffer
}

func take(size int) *[]byte {
	if class := classOf(size); class <= largestClass {
		if buffer, ok := buffers[class].Get().(*[]byte); ok {
			return buffer
		}
		size = 1 << class
	}
	return new(make([]byte, 0, size))
}

func recycle(buffer *[]byte) {
	if class := classOf(cap(*buffer)); class <= largestClass {
		*buffer = (*buffer)[:0]
		buffers[class].Put(buffer)
	}
}
