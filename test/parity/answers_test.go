package parity

import (
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
)

// flatten lists the leaves of a JSON value by their paths.
func flatten(value any, prefix string, into map[string]string) map[string]string {
	fields, _ := value.(object)
	items, _ := value.([]any)
	for name, inner := range fields {
		flatten(inner, prefix+"."+name, into)
	}
	for i, inner := range items {
		flatten(inner, fmt.Sprintf("%s[%d]", prefix, i), into)
	}
	if len(fields)+len(items) == 0 {
		into[strings.TrimPrefix(prefix, ".")] = string(encode(value))
	}
	return into
}

var (
	// The seeds' own times lie before 2025.
	ofTheMoment = regexp.MustCompile(`^"(20(2[5-9]|[3-9]\d)-.*Z|[0-9a-f]{8}-[0-9a-f-]{27})"$`)
	// The server picks these, or words them itself.
	chosen = regexp.MustCompile(`(resourceVersion|clusterIP|clusterIPs\[\d\]|[nN]odePort|\.message|^spec\.extra\..*|^metadata\.name|metadata\.name)$`)
)

// changes lists what the server did to an object that it accepted.
func changes(sent, got object) (list []string) {
	before, after := flatten(sent, "", map[string]string{}), flatten(with(got, path{"metadata", "managedFields"}, nil), "", map[string]string{})
	for field, value := range after {
		switch {
		case before[field] == value:
		case ofTheMoment.MatchString(value), chosen.MatchString(field):
			list = append(list, field+"=*")
		default:
			list = append(list, field+"="+value)
		}
	}
	for field, value := range before {
		if _, kept := after[field]; !kept && value != "{}" && value != "[]" && !strings.HasPrefix(field, "metadata.managedFields") {
			list = append(list, field+"=gone")
		}
	}
	slices.Sort(list)
	return list
}

// describe puts an answer in one line: the code, and either the reason and the faulty fields, or how the
// result differs from what was sent. Of those differences it leaves out the usual ones, and marks any of them
// that is missing with "!".
func describe(r reply, sent object, usual []string) string {
	words := []string{fmt.Sprint(r.code)}
	if r.code >= http.StatusMultipleChoices {
		faults := map[string]bool{}
		causes, _ := at(r.body, path{"details", "causes"}).([]any)
		for _, cause := range causes {
			if kind, ok := at(cause, path{"reason"}).(string); ok {
				faults[fmt.Sprintf("%v:%s", at(cause, path{"field"}), strings.TrimPrefix(kind, "FieldValue"))] = true
			}
		}
		words = append(append(words, fmt.Sprint(r.body["reason"])), slices.Sorted(maps.Keys(faults))...)
		return strings.ReplaceAll(strings.Join(words, " "), long, "<long>")
	}
	own := changes(sent, r.body)
	for _, change := range own {
		if _, found := slices.BinarySearch(usual, change); !found {
			words = append(words, change)
		}
	}
	for _, change := range usual {
		if _, found := slices.BinarySearch(own, change); !found {
			words = append(words, "!"+change)
		}
	}
	if r.warned {
		words = append(words, warned)
	}
	return strings.ReplaceAll(strings.Join(words, " "), long, "<long>")
}

// warned ends the line of an answer with a warning. Kermo may warn where upstream does not.
const warned = "warned"

// owners describes who owns which fields of an object.
func owners(obj object) string {
	entries, _ := at(obj, path{"metadata", "managedFields"}).([]any)
	var lines []string
	for _, entry := range entries {
		lines = append(lines, string(encode(with(entry.(object), path{"time"}, nil))))
	}
	slices.Sort(lines)
	return strings.Join(lines, " ")
}

// passing matches the cells that tell how long ago something was, or hold what the server picked.
var passing = regexp.MustCompile(`\b(\d+[ydhms]){1,2}\b|20[2-9]\d-\S+Z|\b10\.(9[6-9]|1[01]\d)\.\d+\.\d+|:3\d{4}/|[0-9a-f]{8}-[0-9a-f-]{27}`)

func describeTable(table object) string {
	var words []string
	columns, _ := table["columnDefinitions"].([]any)
	for i, c := range columns {
		c := c.(object)
		cell := passing.ReplaceAllString(string(encode(at(table, path{"rows", 0, "cells", i}))), "*")
		words = append(words, fmt.Sprintf("%v(%v,%v,%v)=%s", c["name"], c["type"], c["format"], c["priority"], cell))
	}
	return strings.Join(append(words, fmt.Sprint(at(table, path{"rows", 0, "conditions", 0, "reason"}))), " ")
}
