package budget

import "bytes"

// A cost estimates, without decoding a body, the live bytes that a write of it takes: decoding, defaults,
// managed fields and validation with all its faults. TestTheCostliestBodiesThatAreLetInFitUnderTheCap tries
// the weights.
const (
	perByte   = 8
	perValue  = 256
	perMember = 384 // of an object
	perObject = 1024
	// Managed fields are mostly empty objects.
	perEmptyObject = 128
	perMark        = 320 // of YAML
	// Field sets take time quadratic in the width and the depth of an object, and the memory is held meanwhile. So a
	// member costs a byte more for every so many before it, and an object a byte more for each level.
	membersPerByte = 64
	// An item of a typed list takes its Go size several times over while the list grows. If it is an object, it also
	// gets defaults, and may have a fault in each field.
	perItemSize, perObjectItemSize = 2, 8
)

// JSON is the cost of data as an object of the model's kind, or as a patch to one.
func (m *Model) JSON(data []byte) int64 {
	cost, _ := m.scanJSON(data)
	return cost
}

// UntypedJSON is the cost of data as maps and slices.
func UntypedJSON(data []byte) int64 {
	return new(Model).JSON(data)
}

// scanJSON also returns how deeply data nests. Each list is taken to be the costliest in the type. What it says
// of malformed JSON does not matter, since the decoders check the syntax before they allocate.
func (m *Model) scanJSON(data []byte) (cost int64, deepest int) {
	const list = -1
	var room [32]int32
	open := room[:0] // for each open bracket, list or the members so far
	cost = int64(len(data)) * perByte
	itemNext := false
	for i := 0; i < len(data); i++ {
		c := data[i]
		if c <= ' ' {
			continue
		}
		if itemNext && c != ']' {
			if cost += perValue; c == '{' || c == 'n' { // null is an empty object too
				cost += perObjectItemSize * m.widest
			} else {
				cost += perItemSize * m.widest
			}
		}
		itemNext = false
		switch c {
		case '"':
			i = endOfString(data, i+1)
		case ':':
			if cost += perMember; len(open) > 0 {
				open[len(open)-1]++
				cost += int64(open[len(open)-1]) / membersPerByte
			}
		case ',':
			itemNext = len(open) > 0 && open[len(open)-1] == list
		case '{', '[':
			if open = append(open, 0); len(open) > maxDepth {
				return cost, deepest // the decoder stops here too, and names the cause
			}
			if deepest, itemNext = max(deepest, len(open)), c == '['; itemNext {
				open[len(open)-1] = list
			}
		case '}', ']':
			if len(open) == 0 {
				return cost, deepest
			}
			if members := open[len(open)-1]; members > 0 {
				cost += perObject + int64(len(open))
			} else if members == 0 {
				cost += perEmptyObject + perItemSize*m.widestValue
			}
			open = open[:len(open)-1]
		}
	}
	return cost, deepest
}

// endOfString returns the place of the quote that closes the string whose text begins at start.
func endOfString(data []byte, start int) int {
	for at := start; ; at++ {
		found := bytes.IndexByte(data[at:], '"')
		if found < 0 {
			return len(data)
		}
		at += found
		if text := data[start:at]; (len(text)-len(bytes.TrimRight(text, `\`)))%2 == 0 {
			return at
		}
	}
}

// YAML is the cost of turning data into JSON, without its aliases. Every node needs one of a few marks. Only a
// parser can tell those from the same characters in a text, so all count.
func YAML(data []byte) int64 {
	var marks int64
	for i, c := range data {
		switch c {
		case ',', ':', '[', '?':
			marks++
		case '{':
			marks += 2
		case '-':
			if i+1 == len(data) || data[i+1] <= ' ' || data[i+1] >= 0x80 {
				marks++
			}
		}
	}
	return int64(len(data))*perByte + marks*perMark
}

// ExpandedYAML is the cost of YAML whose aliases make it that many bytes and nodes.
func ExpandedYAML(size, nodes int) int64 { return int64(size)*perByte + int64(nodes)*perMark }

// JSONPatch is what applying a JSON patch costs beyond decoding it and the document. The library keeps a copy of each
// level that it passes through, which is at most the segments of the longest path and the nesting of a value. Copied
// is how many bytes the patch's copy operations may add, all of which may be tiny items.
func JSONPatch(patch, document []byte, segments, copied int) int64 {
	const perCopiedByte = 16
	_, nesting := new(Model).scanJSON(patch)
	return int64(len(patch)+len(document)+copied)*int64(segments+nesting) + int64(copied)*perCopiedByte
}
