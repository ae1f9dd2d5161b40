package check

// Default gives a zero field its default.
func Default[T comparable](field *T, value T) {
	var zero T
	if *field == zero {
		*field = value
	}
}

// DefaultPtr gives an absent optional field its default.
func DefaultPtr[T any](field **T, value T) {
	if *field == nil {
		*field = new(value)
	}
}
