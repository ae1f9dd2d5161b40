package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"kermo.dev/kubelet/internal/event"
	"kermo.dev/kubelet/internal/machine"
)

// Policy says when unused images go.
type Policy struct {
	// Above HighPercent of the disk, images go until use is down to LowPercent. 100 turns that off.
	HighPercent, LowPercent int32
	// An image stays for MinAge after it is first seen, and goes after MaxAge unused, if that is set.
	MinAge, MaxAge time.Duration
}

type usage struct{ first, last time.Time }

// recentUse covers the time between finding an image and creating its container.
const recentUse = time.Minute

func (s *Store) note(id string, inUse bool) usage {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.used == nil {
		s.used = map[string]usage{}
	}
	u := s.used[id]
	if u.first.IsZero() {
		u.first = time.Now()
	}
	if inUse {
		u.last = time.Now()
	}
	s.used[id] = u
	return u
}

// Disk measures the filesystem that holds the images.
func (s *Store) Disk(ctx context.Context) (machine.Disk, error) {
	if path := s.diskPath.Load(); path != nil {
		return machine.ReadDisk(*path)
	}
	reply, err := s.Runtime.Images.ImageFsInfo(ctx, &runtimeapi.ImageFsInfoRequest{})
	if err != nil {
		return machine.Disk{}, err
	}
	if len(reply.ImageFilesystems) == 0 {
		return machine.Disk{}, errors.New("the runtime names no image filesystem")
	}
	path := reply.ImageFilesystems[0].GetFsId().GetMountpoint()
	s.diskPath.Store(&path)
	return machine.ReadDisk(path)
}

// Run collects by the policy every five minutes until ctx ends. The second time comes as soon as the
// images that were there at the start are old enough.
func (s *Store) Run(ctx context.Context, node event.Subject) {
	const period = 5 * time.Minute
	for wait := min(s.Policy.MinAge, period); ; wait = period {
		if err := s.collect(ctx); err != nil && ctx.Err() == nil {
			node.Warn("ImageGCFailed", "Collecting images: %v", err)
			s.Log.Warn("collecting images", zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
	}
}

func (s *Store) collect(ctx context.Context) error {
	disk, err := s.Disk(ctx)
	if err != nil {
		return err
	}
	var excess uint64
	if used := disk.Capacity - disk.Available; s.Policy.HighPercent < 100 && used*100 >= disk.Capacity*uint64(s.Policy.HighPercent) {
		excess = used - disk.Capacity*uint64(s.Policy.LowPercent)/100
	}
	freed, err := s.free(ctx, excess)
	if err == nil && freed < excess {
		err = fmt.Errorf("the image disk is over %d%% full; %d bytes should go, but unused images held only %d", s.Policy.HighPercent, excess, freed)
	}
	return err
}

// RemoveUnused removes every image that the policy's least age allows.
func (s *Store) RemoveUnused(ctx context.Context) error {
	_, err := s.free(ctx, math.MaxUint64)
	return err
}

func (s *Store) free(ctx context.Context, bytes uint64) (freed uint64, err error) {
	images, err := s.Runtime.Images.ListImages(ctx, &runtimeapi.ListImagesRequest{})
	if err != nil {
		return 0, err
	}
	containers, err := s.Runtime.ListContainers(ctx, &runtimeapi.ListContainersRequest{})
	if err != nil {
		return 0, err
	}
	inUse := map[string]bool{}
	for _, c := range containers.Containers {
		inUse[c.ImageId], inUse[c.ImageRef], inUse[c.GetImage().GetImage()] = true, true, true
	}
	var idle []candidate
	for _, image := range images.Images {
		used := inUse[image.Id] || slices.ContainsFunc(image.RepoDigests, func(digest string) bool { return inUse[digest] })
		if u := s.note(image.Id, used); !used && !image.Pinned {
			idle = append(idle, candidate{image, u})
		}
	}
	for _, image := range s.Policy.choose(idle, bytes, time.Now()) {
		if _, removeErr := s.Runtime.Images.RemoveImage(ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: image.Id}}); removeErr != nil {
			err = errors.Join(err, removeErr)
			continue
		}
		s.Log.Info("removed an unused image", zap.String("id", image.Id), zap.Strings("names", image.RepoTags))
		freed += image.Size
		s.mu.Lock()
		delete(s.used, image.Id)
		s.mu.Unlock()
	}
	return freed, err
}

type candidate struct {
	image *runtimeapi.Image
	usage
}

// choose picks the images that are too old, and the least recently used until bytes are freed.
func (p Policy) choose(idle []candidate, bytes uint64, now time.Time) (doomed []*runtimeapi.Image) {
	slices.SortFunc(idle, func(a, b candidate) int { return cmp.Or(a.last.Compare(b.last), a.first.Compare(b.first)) })
	var freed uint64
	for _, c := range idle {
		if now.Sub(c.first) < p.MinAge || now.Sub(c.last) < recentUse {
			continue
		}
		if expired := p.MaxAge > 0 && min(now.Sub(c.first), now.Sub(c.last)) > p.MaxAge; expired || freed < bytes {
			doomed, freed = append(doomed, c.image), freed+c.image.Size
		}
	}
	return doomed
}
