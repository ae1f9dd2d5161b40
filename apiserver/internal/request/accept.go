package request

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// MediaRange is one choice in an Accept header, with the parameters by which a client asks for
// another kind than the resource's own: as=Table;g=meta.k8s.io;v=v1.
type MediaRange struct {
	Type               string
	As, Group, Version string
	quality            float64
}

// Accepted returns the choices in r's Accept header, the preferred first.
func Accepted(r *http.Request) []MediaRange {
	var choices []MediaRange
	for clause := range strings.SplitSeq(cmp.Or(r.Header.Get("Accept"), "*/*"), ",") {
		mediaType, parameters, _ := strings.Cut(clause, ";")
		choice := MediaRange{Type: strings.ToLower(strings.TrimSpace(mediaType)), quality: 1}
		for parameter := range strings.SplitSeq(parameters, ";") {
			switch name, value, _ := strings.Cut(strings.TrimSpace(parameter), "="); name {
			case "as":
				choice.As = value
			case "g":
				choice.Group = value
			case "v":
				choice.Version = value
			case "q":
				choice.quality, _ = strconv.ParseFloat(value, 64) // a malformed one comes last
			}
		}
		choices = append(choices, choice)
	}
	slices.SortStableFunc(choices, func(a, b MediaRange) int {
		return cmp.Or(cmp.Compare(b.quality, a.quality), strings.Count(a.Type, "*")-strings.Count(b.Type, "*"))
	})
	return choices
}
