// Package parity compares the built-in kinds with upstream's.
//
// It takes the valid objects in testdata/seeds, changes one field at a time, sends the results as creates and
// updates, and compares each answer with the one that kube-apiserver 1.34.3 gave, in testdata/answers. After a
// change to the seeds or the mutations, record those again:
//
//	KERMO_PEER=apiserver go test ./test/parity -run TestAnswers/pods.v1 -record
//
// The other tests here follow objects through several requests.
package parity

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"testing"

	"k8s.io/client-go/rest"

	"kermo.dev/test/internal/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

// withoutAdmission leaves the kinds' own rules as the only ones that change or refuse an object.
const withoutAdmission = "--disable-admission-plugins=ServiceAccount,Priority,RuntimeClass,PodSecurity,LimitRanger,ResourceQuota," +
	"DefaultStorageClass,DefaultIngressClass,DefaultTolerationSeconds,StorageObjectInUseProtection,PersistentVolumeClaimResize," +
	"TaintNodesByCondition,CertificateApproval,CertificateSigning,CertificateSubjectRestriction"

const (
	asTable  = "application/json;as=Table;g=meta.k8s.io;v=v1"
	protobuf = "application/vnd.kubernetes.protobuf"
)

// object is a JSON object.
type object = map[string]any

// api sends requests as they are given, with no client library between.
type api struct {
	url    string
	client *http.Client
}

func connect(t testing.TB, s *harness.APIServer) api {
	t.Helper()
	config, err := rest.TLSConfigFor(s.Config())
	harness.Must(t, err)
	return api{s.URL, &http.Client{Transport: &http.Transport{
		TLSClientConfig: &tls.Config{RootCAs: config.RootCAs, GetClientCertificate: config.GetClientCertificate}, MaxIdleConnsPerHost: 16,
	}}}
}

type reply struct {
	code   int
	warned bool
	raw    []byte
	body   object // nil unless the answer is JSON
}

func (a api) send(t testing.TB, method, path string, body any) reply {
	t.Helper()
	return a.sendAccepting(t, "application/json", method, path, body)
}

func (a api) sendAccepting(t testing.TB, accept, method, path string, body any) reply {
	t.Helper()
	var content []byte
	if body != nil {
		content = encode(body)
	}
	req, err := http.NewRequestWithContext(t.Context(), method, a.url+path, bytes.NewReader(content))
	harness.Must(t, err)
	req.Header = http.Header{"Accept": {accept}, "Content-Type": {"application/json"}, "User-Agent": {"parity"}}
	response, err := a.client.Do(req)
	if errors.Is(err, io.EOF) { // the handler panicked, as upstream's does on a few inputs
		return reply{code: 599, body: object{"reason": "HungUp"}}
	}
	harness.Must(t, err)
	defer response.Body.Close()
	r := reply{code: response.StatusCode, warned: response.Header.Get("Warning") != ""}
	r.raw, err = io.ReadAll(response.Body)
	harness.Must(t, err)
	if bytes.HasPrefix(r.raw, []byte("{")) {
		harness.Must(t, json.Unmarshal(r.raw, &r.body))
	}
	return r
}

func (a api) must(t testing.TB, method, path string, body any) object {
	t.Helper()
	r := a.send(t, method, path, body)
	if r.code >= http.StatusMultipleChoices {
		t.Fatalf("%s %s: %d: %s", method, path, r.code, r.raw)
	}
	return r.body
}

func encode(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err) // every value here came from JSON
	}
	return data
}
