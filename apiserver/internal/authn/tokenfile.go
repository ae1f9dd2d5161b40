package authn

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"strings"

	"go.uber.org/zap"
	"k8s.io/apiserver/pkg/authentication/user"

	"kermo.dev/apiserver/internal/reload"
	"kermo.dev/staging/configfile"
)

// staticTokens is keyed by hash, so that the time of a lookup says nothing about a token.
type staticTokens map[[sha256.Size]byte]user.DefaultInfo

func tokenFile(ctx context.Context, path string, log *zap.Logger) (tokenSource, error) {
	tokens, err := reload.Watch(ctx, log, func() (*staticTokens, error) { return readTokenFile(path) }, path)
	return func(_ context.Context, token bearer) (tokenResult, error) {
		if u, ok := (*tokens.Get())[sha256.Sum256([]byte(token.raw))]; ok {
			return tokenResult{user: &u}, nil
		}
		return tokenResult{}, nil
	}, err
}

// readTokenFile reads lines of the form: token,user,uid,"group1,group2"
func readTokenFile(path string) (*staticTokens, error) {
	text, err := configfile.ReadText(path)
	if err != nil {
		return nil, err
	}
	reader := csv.NewReader(bytes.NewReader(text))
	reader.FieldsPerRecord, reader.Comment, reader.TrimLeadingSpace = -1, '#', true
	tokens := staticTokens{}
	for {
		record, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return &tokens, nil
		} else if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		if record = tidy(record); strings.Join(record, "") == "" {
			continue
		}
		line, _ := reader.FieldPos(0)
		key := sha256.Sum256([]byte(record[0]))
		_, repeated := tokens[key]
		switch {
		case len(record) < 3 || record[0] == "" || record[1] == "":
			return nil, fmt.Errorf("%s:%d: a line needs a token, a user and a UID, separated by commas", path, line)
		case len(record) > 4 && strings.Join(record[4:], "") != "":
			return nil, fmt.Errorf(`%s:%d: too many columns; put several groups in quotes: "a,b"`, path, line)
		case repeated:
			return nil, fmt.Errorf("%s:%d: this token stands on an earlier line too", path, line)
		}
		u := user.DefaultInfo{Name: record[1], UID: record[2]}
		if len(record) > 3 && record[3] != "" {
			u.Groups = tidy(strings.Split(record[3], ","))
		}
		tokens[key] = u
	}
}

func tidy(values []string) []string {
	for i, value := range values {
		values[i] = strings.TrimSpace(value)
	}
	return values
}
