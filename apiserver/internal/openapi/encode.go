package openapi

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	gnosticv2 "github.com/google/gnostic-models/openapiv2"
	gnosticv3 "github.com/google/gnostic-models/openapiv3"
	"google.golang.org/protobuf/proto"
	"k8s.io/klog/v2"

	"kermo.dev/apiserver/internal/apischema"
	"kermo.dev/staging/version"
)

const remoteTimeout = 3 * time.Second

// object is a piece of a document.
type object = map[string]any

var info = object{"title": "Kubernetes", "version": version.Major + "." + version.Minor}

func encode(key documentKey, from source) ([]byte, error) {
	ctx, cancel := context.WithTimeout(context.Background(), remoteTimeout)
	defer cancel()
	var out bytes.Buffer
	w, err := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	if err != nil {
		return nil, err
	}
	if key.path == v2Path {
		err = writeV2(ctx, w, from, key.protobuf)
	} else {
		err = writeV3(ctx, w, from, key)
	}
	if err == nil {
		err = w.Close()
	}
	if err != nil {
		return nil, fmt.Errorf("building %s: %w", key.path, err)
	}
	return bytes.Clone(out.Bytes()), nil
}

func writeV3(ctx context.Context, w io.Writer, from source, key documentKey) (err error) {
	var data []byte
	if len(from.remotes) > 0 {
		data, err = from.remotes[0].Get(ctx, key.path)
	} else {
		b := describe(apischema.V3, from.kinds)
		data, err = json.Marshal(object{"openapi": "3.0.0", "info": info, "paths": b.paths, "components": object{"schemas": b.Schemas}})
	}
	if err != nil {
		return err
	}
	if key.protobuf {
		return writeProtobuf(w, data, gnosticv3.ParseDocument)
	}
	_, err = w.Write(data)
	return err
}

// sections are the members of a v2 document that are maps by name.
type sections map[string]object

func writeV2(ctx context.Context, w io.Writer, from source, protobuf bool) error {
	b := describe(apischema.V2, from.kinds)
	all := sections{"paths": b.paths, "parameters": b.sharedParameters, "definitions": {}}
	for name, definition := range b.Schemas {
		all["definitions"][name] = definition
	}
	for _, remote := range from.remotes {
		if err := all.merge(ctx, remote); err != nil {
			klog.ErrorS(err, "Leaving an aggregated API out of OpenAPI v2", "api", remote.GroupVersion)
		}
	}
	if !protobuf {
		return json.NewEncoder(w).Encode(all.document())
	}
	// Protobuf messages merge when they are concatenated. Converting a few
	// members at a time spares the parse tree of the whole document.
	for _, section := range slices.Sorted(maps.Keys(all)) {
		for names := range slices.Chunk(slices.Sorted(maps.Keys(all[section])), 16) {
			part := sections{section: {}}
			for _, name := range names {
				part[section][name] = all[section][name]
			}
			data, err := json.Marshal(part.document())
			if err != nil {
				return err
			}
			if err := writeProtobuf(w, data, gnosticv2.ParseDocument); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s sections) document() object {
	document := object{"swagger": "2.0", "info": info, "paths": object{}}
	for name, section := range s {
		document[name] = section
	}
	return document
}

// merge adds an aggregated server's paths, and the definitions and parameters
// that the document lacks.
func (s sections) merge(ctx context.Context, remote Remote) error {
	data, err := remote.Get(ctx, v2Path)
	if err != nil {
		return err
	}
	if _, err := gnosticv2.ParseDocument(data); err != nil {
		return err
	}
	var theirs struct{ Paths, Definitions, Parameters map[string]json.RawMessage }
	if err := json.Unmarshal(data, &theirs); err != nil {
		return err
	}
	maps.DeleteFunc(theirs.Paths, func(path string, _ json.RawMessage) bool {
		return !strings.HasPrefix(path, prefixOf(remote.GroupVersion)+"/")
	})
	for section, members := range map[string]map[string]json.RawMessage{"paths": theirs.Paths, "definitions": theirs.Definitions, "parameters": theirs.Parameters} {
		for name, member := range members {
			if s[section][name] == nil {
				s[section][name] = member
			}
		}
	}
	return nil
}

func writeProtobuf[M proto.Message](w io.Writer, data []byte, parse func([]byte) (M, error)) error {
	message, err := parse(data)
	if err != nil {
		return err
	}
	if data, err = proto.Marshal(message); err != nil {
		return err
	}
	_, err = w.Write(data)
	return err
}
