package wire

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes/scheme"
)

// fixtures returns k8s.io/api's protobuf samples, which fill in every field of every kind.
func fixtures(t testing.TB, pattern string) []string {
	t.Helper()
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "k8s.io/api").Output()
	if err != nil {
		t.Fatal(err)
	}
	files, err := filepath.Glob(filepath.Join(strings.TrimSpace(string(dir)), "testdata", "HEAD", pattern))
	if err != nil || len(files) == 0 {
		t.Fatalf("no fixture matches %s: %v", pattern, err)
	}
	return files
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func checkTranscoding(t *testing.T, obj Message) {
	t.Helper()
	goType := reflect.TypeOf(obj).Elem()
	message := must(obj.Marshal())
	decoded := reflect.New(goType).Interface().(Message)
	if err := decoded.Unmarshal(message); err != nil {
		t.Fatal(err)
	}
	got, err := NewTranscoder(goType).Append(nil, "", message)
	if goType.Name() == "StatefulSet" {
		got = bytes.ReplaceAll(got, []byte(`"kind":"PersistentVolumeClaim","apiVersion":"v1",`), nil)
	}
	want := must(json.Marshal(decoded))
	if goType.Name() == "CSINode" {
		want = append(want[:bytes.Index(want, []byte(`,"status":{`))], '}')
	}
	if err != nil || !bytes.Equal(got, want) {
		t.Errorf("%s: error %v\n got %s\nwant %s", goType, err, got, want)
	}
}

func TestEveryKindTranscodesAsEncodingJSONWritesIt(t *testing.T) {
	checked := 0
	for _, file := range fixtures(t, "*.pb") {
		data := must(os.ReadFile(file))
		meta, message, err := Unwrap(data)
		if err != nil {
			t.Fatalf("%s: %v", file, err)
		}
		if wrapped := NewEnvelope(meta.APIVersion, meta.Kind).Wrap(nil, message); !bytes.Equal(wrapped, data) {
			t.Errorf("%s: wrapping it again gives other bytes", file)
		}
		obj, err := scheme.Scheme.New(schema.FromAPIVersionAndKind(meta.APIVersion, meta.Kind))
		if runtime.IsNotRegisteredError(err) {
			continue // not a resource: AdmissionReview and its like
		}
		checkTranscoding(t, obj.(Message))
		if err := obj.(Message).Unmarshal(message); err != nil {
			t.Fatalf("%s: %v", file, err)
		}
		checkTranscoding(t, obj.(Message))
		checked++
	}
	if checked < 100 {
		t.Errorf("only %d kinds were checked", checked)
	}
}

func TestAwkwardValuesTranscode(t *testing.T) {
	checkTranscoding(t, &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Annotations: map[string]string{"": "", "a<b": "\"\\\n\x00\x7f\xff é \u2028"}, Generation: -1},
		Data:       map[string][]byte{"nil": nil, "empty": {}, "long": bytes.Repeat([]byte{0xfe}, 300)},
		Immutable:  new(false),
	})
	checkTranscoding(t, &corev1.Pod{Spec: corev1.PodSpec{
		Priority: new(int32(-5)), Containers: []corev1.Container{{}, {Args: []string{"", "x"}}},
	}, Status: corev1.PodStatus{StartTime: &metav1.Time{}, Conditions: []corev1.PodCondition{{LastProbeTime: metav1.Unix(0, 0)}}}})
}

func TestWithRevisionChangesOnlyTheResourceVersion(t *testing.T) {
	for _, nameLength := range []int{0, 100, 105, 110, 20000} { // the metadata's length takes 1 to 3 bytes
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: strings.Repeat("n", nameLength), Generation: 2}, Spec: corev1.PodSpec{NodeName: "w1"}}
		for _, revision := range []int64{1234567890123, 7} {
			got := must(WithRevision(must(pod.Marshal()), revision))
			pod.ResourceVersion = string(must(json.Marshal(revision)))
			if !bytes.Equal(got, must(pod.Marshal())) {
				t.Errorf("name of %d bytes, revision %d: the message differs from a fresh encoding", nameLength, revision)
			}
		}
	}
}

func TestTruncatedMessagesAreErrors(t *testing.T) {
	message := must((&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "web"}}).Marshal())
	if _, err := NewTranscoder(reflect.TypeFor[corev1.Pod]()).Append(nil, "", message[:5]); err == nil {
		t.Error("transcoding succeeded")
	}
	if _, err := WithRevision(message[:5], 1); err == nil {
		t.Error("WithRevision succeeded")
	}
}

func BenchmarkTranscodingAPod(b *testing.B) {
	_, message, err := Unwrap(must(os.ReadFile(fixtures(b, "core.v1.Pod.pb")[0])))
	if err != nil {
		b.Fatal(err)
	}
	transcoder, out := NewTranscoder(reflect.TypeFor[corev1.Pod]()), []byte(nil)
	for b.Loop() {
		out = must(transcoder.Append(out[:0], "", message))
	}
	b.SetBytes(int64(len(out)))
}

// Whatever decodes must transcode to what encoding/json writes, and nothing may panic.
func FuzzTranscoding(f *testing.F) {
	_, message, _ := Unwrap(must(os.ReadFile(fixtures(f, "core.v1.Service.pb")[0])))
	f.Add(message)
	transcoder := NewTranscoder(reflect.TypeFor[corev1.Service]())
	f.Fuzz(func(t *testing.T, message []byte) {
		_, _ = transcoder.Append(nil, "", message)
		_, _ = WithRevision(message, 1)
		_, _, _ = Unwrap(append([]byte(magic), message...))
		service := new(corev1.Service)
		if service.Unmarshal(message) != nil {
			return
		}
		service.ManagedFields = nil // their JSON is checked before it is stored
		if _, err := json.Marshal(service); err == nil {
			checkTranscoding(t, service)
		}
	})
}
