package image

import (
	"slices"
	"strings"
	"testing"
	"time"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestCredentialsGoOnlyToTheirRegistry(t *testing.T) {
	var k keyring
	if err := k.add([]byte(`{"auths": {
		"https://index.docker.io/v1/": {"auth": "aHViOnBhc3M="},
		"registry.example": {"username": "host"}, "registry.example/team": {"username": "team"},
		"*.cloud.example": {"username": "star"}, "localhost:5000": {"username": "port"}, "[::1]:5000": {"username": "six"}}}`)); err != nil {
		t.Fatal(err)
	}
	for image, want := range map[string]string{
		"nginx": "hub", "library/nginx:1": "hub", "registry.example/app": "host", "registry.example/team/app": "team host",
		"eu.cloud.example/app": "star", "localhost:5000/app": "port", "[::1]:5000/app": "six",
		"registry.example.other/app": "", "registry.example:444/app": "", "a.b.cloud.example/app": "", "localhost/app": "",
	} {
		var users []string
		for _, auth := range k.lookUp(image) {
			users = append(users, auth.Username)
		}
		if got := strings.Join(users, " "); got != want {
			t.Errorf("%s gets %q, want %q", image, got, want)
		}
	}
}

func TestLeastRecentlyUsedImagesGoFirst(t *testing.T) {
	now := time.Now()
	idle := func(id string, seen, used time.Duration) candidate {
		return candidate{&runtimeapi.Image{Id: id, Size: 10}, usage{now.Add(-seen), now.Add(-used)}}
	}
	images := []candidate{
		idle("hour", 99*time.Hour, time.Hour), idle("day", 99*time.Hour, 24*time.Hour),
		idle("new", time.Minute, 99*time.Hour), idle("starting", 99*time.Hour, time.Second),
	}
	for _, c := range []struct {
		bytes  uint64
		maxAge time.Duration
		want   []string
	}{{0, 0, nil}, {5, 0, []string{"day"}}, {1000, 0, []string{"day", "hour"}}, {0, 2 * time.Hour, []string{"day"}}} {
		var got []string
		for _, image := range (Policy{MinAge: 2 * time.Minute, MaxAge: c.maxAge}).choose(images, c.bytes, now) {
			got = append(got, image.Id)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}
