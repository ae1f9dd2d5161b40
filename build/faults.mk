# The suites behind docs/reliability.md.

.PHONY: test-faults test-soak test-race fuzz

test-faults: packages build-core ## break a six-host cluster at random, 300 times, and check its history
	$(go-test-as-root) -tags=grpcnotrace,faults -timeout=180m -v -skip=UnderChurn ./test/faults

test-soak: packages build-core ## churn such a cluster for 30 minutes, and check that no daemon grows
	$(go-test-as-root) -tags=grpcnotrace,faults -timeout=0 -v -run=UnderChurn ./test/faults

# These suites run the daemons from bin/, and not from images, which hold no C library. The next build puts the plain ones back.
RACE_SUITES = access api controllers etcdops extensions faults kubelet network scheduler
RACE_REPORTS = $(CURDIR)/.cache/races
test-race: packages build-core ## run the suites on daemons that are built with the race detector
	CGO_ENABLED=1 go build -race -o bin/ $(addprefix ./,$(filter-out %/kermoadm,$(MAINS)))
	rm -rf $(RACE_REPORTS) && mkdir -p $(RACE_REPORTS)
	GORACE=log_path=$(RACE_REPORTS)/race $(go-test-as-root) -timeout=60m -skip='ExhaustNothing|PastALimit|AFloodOf' $(RACE_SUITES:%=./test/%); \
		status=$$?; ! grep -r '' $(RACE_REPORTS) && exit $$status

# Go's fuzzer now and then reports its own deadline as a failure, so a target gets a second run. A real finding is
# saved in testdata, and fails that run too. Shrinking an input is bounded, or it would take the whole of a short run.
FUZZ_TIME = 30s
fuzz-one = $(go-test-as-root) -run='^$$' -fuzz="^$$name$$" -fuzztime=$(FUZZ_TIME) -fuzzminimizetime=100x -parallel=1 ./$${file%/*} </dev/null
fuzz: packages build-core ## run each fuzz target for FUZZ_TIME
	@grep -rHo --include='*_test.go' '^func Fuzz\w*' $(MODULES) | while IFS=' :' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		$(fuzz-one) || $(fuzz-one) || exit; \
	done
