// Package access tests who may do what, through a real apiserver: authentication, authorization,
// admission, audit, encryption at rest and fairness. With KERMO_PEER=apiserver the same tests run
// against upstream's, except where they are about what only Kermo does.
package access

import (
	"testing"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }
