package kube

import (
	"bufio"
	"bytes"
	"net/url"
	"os"
	"path/filepath"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Whatever a server sends, the readers end, and a list that is cut short never passes for whole.
func FuzzAnswers(f *testing.F) {
	f.Add([]byte("k8s\x00\x0a\x00\x12\x0c\x0a\x03\x12\x017\x12\x05\x0a\x03\x0a\x01a"))
	f.Add([]byte("\x00\x00\x00\x11\x0a\x05ADDED\x12\x08\x0a\x06k8s\x00\x12\x00"))
	f.Add([]byte(`{"kind":"PodList","items":[{"metadata":{"name":"a"}}],"type":"ADDED","object":{}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		items := func(data []byte) (n int, err error) {
			err = readProtobufList(bufio.NewReader(bytes.NewReader(data)), &metav1.ListMeta{}, func(*corev1.Pod) { n++ })
			return n, err
		}
		if whole, err := items(data); err == nil {
			if part, err := items(data[:len(data)/2]); err == nil && part != whole {
				t.Errorf("half of the answer passes for a list of %d, and the whole has %d", part, whole)
			}
		}
		_ = readJSONList(bytes.NewReader(data), &metav1.ListMeta{}, func(*corev1.Pod) {})
		for _, next := range []eventSource{protobufEvents(bytes.NewReader(data)), jsonEvents(bytes.NewReader(data))} {
			for _, object, err := next(); err == nil; _, object, err = next() {
				_ = decode(object, &corev1.Pod{})
			}
		}
	})
}

// However the file of servers is damaged, each address in it can stand in a URL and names no other host there.
func FuzzServerList(f *testing.F) {
	f.Add("\ufeff10.0.0.1:6443 # first\r\n[fd00::1]:6443\nb@c:1\napi.example:0\n")
	f.Add("a%b:1\n[a]:1\na\\b:1")
	f.Fuzz(func(t *testing.T, content string) {
		list := &serverList{path: filepath.Join(t.TempDir(), "list")}
		if err := os.WriteFile(list.path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		for _, address := range list.read() {
			if u, err := url.Parse("https://" + address); err != nil || u.Host != address {
				t.Errorf("%q gives %v, %v", address, u, err)
			}
		}
	})
}
