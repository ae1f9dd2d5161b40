package rest

import (
	"bytes"

	"go.yaml.in/yaml/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// CheckAliases refuses YAML that its aliases would blow up past the limit on a body. The parser
// bounds only the number of nodes, so one long string named many times would get through.
func CheckAliases(data []byte) error {
	if !bytes.ContainsRune(data, '&') || !bytes.ContainsRune(data, '*') {
		return nil
	}
	var root yaml.Node
	if err := yaml.Unmarshal(data, &root); err != nil {
		return apierrors.NewBadRequest("the body is not valid YAML: " + err.Error())
	}
	if expandedSize(&root, map[*yaml.Node]int{}) > MaxBodyBytes {
		return tooLarge("the body, with its YAML aliases expanded,")
	}
	return nil
}

func expandedSize(node *yaml.Node, anchors map[*yaml.Node]int) int {
	if node.Alias != nil {
		if size, closed := anchors[node.Alias]; closed {
			return size
		}
		return MaxBodyBytes + 1 // it stands inside its own anchor
	}
	size := len(node.Value) + 1
	for _, child := range node.Content {
		if size += expandedSize(child, anchors); size > MaxBodyBytes {
			break
		}
	}
	if node.Anchor != "" {
		anchors[node] = size
	}
	return size
}
