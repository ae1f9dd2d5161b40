package api

import (
	"reflect"

	"k8s.io/apimachinery/pkg/api/equality"
)

// Equal reports whether two values mean the same to the API. The plain comparison comes first because
// it passes over the parts that they share, which mostly is nearly all.
func Equal[T any](a, b T) bool { return reflect.DeepEqual(a, b) || equality.Semantic.DeepEqual(a, b) }
