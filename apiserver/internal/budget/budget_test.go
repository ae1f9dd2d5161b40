package budget

import (
	"context"
	"reflect"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
)

func claim(b *Budget, name string, groups ...string) *Claim {
	return new(b.Claim(&user.DefaultInfo{Name: name, Groups: groups}))
}

func TestANamespacesAccountsTogetherHoldAtMostHalfOfTheBytes(t *testing.T) {
	b := New(128 << 20)
	var held []*Claim
	for i := range 100 {
		c := claim(b, "system:serviceaccount:tenant:"+strings.Repeat("a", i+1))
		if err := c.Hold(FreeBytes + 1<<20); err == nil {
			held = append(held, c)
		} else if !apierrors.IsTooManyRequests(err) {
			t.Fatal(err)
		}
	}
	if len(held) != 16 {
		t.Errorf("%d MiB of 32 are held", len(held))
	}
	if err := claim(b, "system:serviceaccount:tenant:a").Hold(FreeBytes); err != nil {
		t.Errorf("a small body: %v", err)
	}
	if err := claim(b, "admin", user.SystemPrivilegedGroup).Hold(1 << 30); err != nil {
		t.Errorf("an administrator: %v", err)
	}
	other := claim(b, "other")
	if err := other.Hold(3 << 20); err != nil {
		t.Errorf("another user: %v", err)
	}
	for _, c := range append(held, other) {
		c.Release()
	}
	if b.arriving.free != 32<<20 || len(b.arriving.held) != 0 {
		t.Errorf("left behind: %+v", b.arriving)
	}
}

func TestDecodingTakesTurnsBetweenUsersAndGivesUpInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, start := New(128<<20), time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := claim(b, "admin", user.SystemPrivilegedGroup).Decode(ctx, 97<<20, 0); !apierrors.IsRequestEntityTooLargeError(err) {
			t.Errorf("a body over the limit: %v", err)
		}
		first, second, other := claim(b, "greedy"), claim(b, "greedy"), claim(b, "other")
		if err := first.Decode(ctx, 1, 1<<30); err != nil {
			t.Fatalf("a small change to a costly object: %v", err)
		}
		secondDone, otherDone := make(chan error), make(chan error)
		go func() { secondDone <- second.Decode(ctx, 90<<20, 0) }()
		synctest.Wait()
		go func() { otherDone <- other.Decode(ctx, 90<<20, 0) }()
		synctest.Wait()
		if err := claim(b, "greedy").Decode(ctx, freeCost, 0); err != nil {
			t.Errorf("a small body: %v", err)
		}
		first.Release()
		if err := <-otherDone; err != nil || time.Since(start) != 0 {
			t.Errorf("the other user, after %v: %v", time.Since(start), err)
		}
		if err := <-secondDone; !apierrors.IsTooManyRequests(err) || time.Since(start) != longestWait {
			t.Errorf("the greedy user, after %v: %v", time.Since(start), err)
		}
		other.Release()
		second.Release()
		if b.decoding.free != 128<<20 || len(b.decoding.held)+len(b.waiting) != 0 {
			t.Errorf("left behind: %+v, %d waiting", b.decoding, len(b.waiting))
		}
	})
}

func TestTextCostsItsBytesWhateverItLooksLike(t *testing.T) {
	model := ModelOf(reflect.TypeFor[corev1.Secret]())
	items := strings.Repeat(`{},`, 1000)
	text, list := model.JSON([]byte(`{"a\\":"\"[`+items+`"}`)), model.JSON([]byte(`{"a\\":[`+items+`{}]}`))
	if text > 4000*perByte || list < 1000*perValue {
		t.Errorf("a text costs %d, and a list %d", text, list)
	}
	inner, _ := (&corev1.Pod{Spec: corev1.PodSpec{Containers: make([]corev1.Container, 1000)}}).Marshal()
	secret, _ := (&corev1.Secret{Data: map[string][]byte{"pod": inner}}).Marshal()
	if cost, err := model.Protobuf(secret); err != nil || cost > 2*int64(len(secret))*perByte {
		t.Errorf("%d bytes of data cost %d: %v", len(secret), cost, err)
	}
	if cost, err := ModelOf(reflect.TypeFor[corev1.Pod]()).Protobuf(inner); err != nil || cost < 1000*int64(reflect.TypeFor[corev1.Container]().Size()) {
		t.Errorf("1,000 containers cost %d: %v", cost, err)
	}
}

func TestAnOrdinaryBodyIsWeighedAndLetInWithoutAllocating(t *testing.T) {
	b, someone := New(128<<20), &user.DefaultInfo{Name: "someone"}
	text := []byte(`{"spec":{"containers":[{"name":"a","env":[` + strings.Repeat(`{"name":"A","value":"b"},`, 100) + `{}]}]}}`)
	message, _ := (&corev1.Pod{Spec: corev1.PodSpec{Containers: []corev1.Container{{Env: make([]corev1.EnvVar, 100)}}}}).Marshal()
	if allocations := testing.AllocsPerRun(10, func() {
		c, model := b.Claim(someone), ModelOf(reflect.TypeFor[corev1.Pod]())
		cost, err := model.Protobuf(message)
		if err != nil || c.Hold(len(text)) != nil || c.Decode(t.Context(), max(cost, model.JSON(text)), 0) != nil || c.cost != 0 {
			t.Error("it was counted or refused")
		}
		c.Release()
	}); allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

// Whatever is weighed and then decodes has been charged for its items.
func FuzzCosts(f *testing.F) {
	seed, _ := (&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "a"}, Spec: corev1.PodSpec{Containers: make([]corev1.Container, 3)}}).Marshal()
	f.Add(seed)
	f.Add([]byte(`{"a\\":["\"",null,{}]}]]"`))
	model := ModelOf(reflect.TypeFor[corev1.Pod]())
	f.Fuzz(func(t *testing.T, data []byte) {
		if model.JSON(data) < int64(len(data)) || YAML(data) < int64(len(data)) {
			t.Error("it costs less than its bytes")
		}
		var pod corev1.Pod
		if cost, err := model.Protobuf(data); err == nil && pod.Unmarshal(data) == nil {
			if least := len(pod.Spec.Containers) * int(reflect.TypeFor[corev1.Container]().Size()); cost < int64(least) {
				t.Errorf("it costs %d, and its containers take %d", cost, least)
			}
		}
	})
}
