package configfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseTrees returns the root of each document that is not empty.
func parseTrees(name string, text []byte) ([]*yaml.Node, error) {
	// YAML is not quite a superset of JSON: it lacks surrogate escapes and objects in a row.
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		if roots, err := parseJSON(text); err == nil {
			return roots, nil
		}
	}
	var roots []*yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	for {
		var doc yaml.Node
		if err := decoder.Decode(&doc); errors.Is(err, io.EOF) {
			return roots, nil
		} else if err != nil {
			return nil, syntaxProblem(name, text, err)
		}
		if root := doc.Content[0]; root.ShortTag() != "!!null" {
			roots = append(roots, root)
		}
	}
}

func syntaxProblem(name string, text []byte, err error) error {
	p := &Problem{File: name, Line: 1, Cause: strings.TrimPrefix(err.Error(), "yaml: ")}
	if _, err := fmt.Sscanf(p.Cause, "line %d:", &p.Line); err == nil {
		_, p.Cause, _ = strings.Cut(p.Cause, ": ")
	}
	// The parser often notices a slip a line early or late, one on the first line later still, and never names these.
	for i, line := range strings.Split(string(text), "\n") {
		if slip := slipIn(line); slip != "" && (i+2 >= p.Line || i == 0) {
			p.Cause += fmt.Sprintf(" (line %d %s)", i+1, slip)
			break
		}
	}
	return p
}

func slipIn(line string) string {
	switch {
	case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
		return "is indented with a tab, and YAML takes only spaces"
	case strings.Contains(line, "\u00a0"):
		return "has a no-break space, as text copied from a web page does; replace it with a plain one"
	case strings.HasPrefix(line, "```"):
		return "is a Markdown code fence; remove it"
	case strings.HasPrefix(strings.TrimLeft(line, " "), "//"):
		return "is a // comment, which neither JSON nor YAML has; start it with #"
	}
	return ""
}

// jsonParser builds the tree that the YAML parser would, with line numbers.
type jsonParser struct {
	text    []byte
	tokens  *json.Decoder
	counted int64 // the offset up to which lines were counted
	line    int
}

func parseJSON(text []byte) ([]*yaml.Node, error) {
	p := jsonParser{text: text, tokens: json.NewDecoder(bytes.NewReader(text)), line: 1}
	p.tokens.UseNumber()
	var roots []*yaml.Node
	for len(bytes.TrimSpace(text[p.tokens.InputOffset():])) > 0 {
		root, err := p.value(0)
		if err != nil {
			return nil, err
		}
		roots = append(roots, root)
	}
	return roots, nil
}

func (p *jsonParser) value(depth int) (*yaml.Node, error) {
	if depth > maxDepth {
		return nil, errors.New("nested too deeply")
	}
	token, err := p.tokens.Token()
	if err != nil {
		return nil, err
	}
	offset := p.tokens.InputOffset()
	p.line += bytes.Count(p.text[p.counted:offset], []byte("\n"))
	p.counted = offset
	node := &yaml.Node{Kind: yaml.ScalarNode, Line: p.line}
	switch token := token.(type) {
	case nil:
		node.Value = "null"
	case string:
		node.Value, node.Style = token, yaml.DoubleQuotedStyle
	case json.Delim:
		node.Kind = yaml.SequenceNode
		if token == '{' {
			node.Kind = yaml.MappingNode
		}
		for p.tokens.More() {
			child, err := p.value(depth + 1)
			if err != nil {
				return nil, err
			}
			node.Content = append(node.Content, child)
		}
		_, err = p.tokens.Token()
	default:
		node.Value = fmt.Sprint(token)
	}
	return node, err
}
