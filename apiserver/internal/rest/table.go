package rest

import (
	"cmp"
	"encoding/json"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

var defaultColumns = []Column[Object]{
	{Name: "Name", Format: "name", Description: "The object's name.", Value: func(obj Object, _ time.Time) any { return obj.GetName() }},
	{Name: "Created At", Type: "date", Description: "When the object was created.", Value: func(obj Object, _ time.Time) any {
		return obj.GetCreationTimestamp().UTC().Format(time.RFC3339)
	}},
}

func (a *answer) writeTable(o *output, f *form, messages [][]byte, meta metav1.ListMeta) (err error) {
	if o.buf, err = a.appendTableHead(o.buf, f, meta, true); err != nil {
		return err
	}
	now := time.Now()
	return writeJSONArray(o, messages, func(dst, message []byte) ([]byte, error) {
		obj, err := f.unmarshal(message)
		if err != nil {
			return dst, err
		}
		return a.appendRow(dst, f, obj, message, now)
	})
}

// appendTableOf appends the table of one object. In a watch, only the first has column definitions.
func (a *answer) appendTableOf(dst []byte, f *form, message []byte, withColumns bool) ([]byte, error) {
	obj, err := f.unmarshal(message)
	if err != nil {
		return dst, err
	}
	if dst, err = a.appendTableHead(dst, f, metav1.ListMeta{ResourceVersion: obj.GetResourceVersion()}, withColumns); err != nil {
		return dst, err
	}
	dst = append(dst, '[')
	if obj.GetName() != "" { // a bookmark has no row
		dst, err = a.appendRow(dst, f, obj, message, time.Now())
	}
	return append(dst, "]}"...), err
}

func (a *answer) appendTableHead(dst []byte, f *form, meta metav1.ListMeta, withColumns bool) ([]byte, error) {
	dst, err := appendListHead(dst, a.partial.kind.GroupVersion().String(), "Table", meta)
	if err != nil {
		return dst, err
	}
	var definitions []metav1.TableColumnDefinition
	for _, c := range f.columns {
		definition := metav1.TableColumnDefinition{Name: c.Name, Type: cmp.Or(c.Type, "string"), Format: c.Format, Description: c.Description}
		if c.Wide {
			definition.Priority = 1
		}
		if withColumns {
			definitions = append(definitions, definition)
		}
	}
	encoded, err := json.Marshal(definitions)
	return append(append(append(dst, `,"columnDefinitions":`...), encoded...), `,"rows":`...), err
}

func (a *answer) appendRow(dst []byte, f *form, obj Object, message []byte, now time.Time) ([]byte, error) {
	row := struct {
		Cells      []any                      `json:"cells"`
		Conditions []metav1.TableRowCondition `json:"conditions,omitempty"`
	}{Cells: make([]any, len(f.columns))}
	for i, column := range f.columns {
		row.Cells[i] = column.Value(obj, now)
	}
	if f.rowConditions != nil {
		row.Conditions = f.rowConditions(obj)
	}
	encoded, err := json.Marshal(row)
	if err != nil {
		return dst, err
	}
	dst = append(append(dst, encoded[:len(encoded)-1]...), `,"object":`...)
	switch a.include {
	case metav1.IncludeNone:
		dst = append(dst, "null"...)
	case metav1.IncludeObject:
		dst, err = f.appendJSON(dst, message, false)
	default:
		if f, message, err = a.project(f, message); err == nil {
			dst, err = f.appendJSON(dst, message, false)
		}
	}
	return append(dst, '}'), err
}
