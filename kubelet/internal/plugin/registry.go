// Package plugin finds the plugins that announce themselves by a socket in plugins_registry, and
// hands each to the part of the kubelet that serves its type.
package plugin

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/fsnotify/fsnotify"
	"go.uber.org/zap"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"kermo.dev/kubelet/internal/cri"
)

const (
	callTimeout = 10 * time.Second
	rescan      = time.Minute
)

// Handler takes a plugin into use until ctx ends, which is when its socket goes.
type Handler func(ctx context.Context, info *registration.PluginInfo) error

type session struct {
	socket fs.FileInfo
	end    context.CancelFunc
}

// Watch registers the plugins in dir until ctx ends.
func Watch(ctx context.Context, log *zap.Logger, dir string, handlers map[string]Handler) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	period := rescan
	if watcher, err := fsnotify.NewWatcher(); err == nil && watcher.Add(dir) == nil {
		defer watcher.Close()
		changes, overflows = watcher.Events, watcher.Errors
	} else {
		period = time.Second
	}
	var wg sync.WaitGroup
	defer wg.Wait()
	sessions := map[string]session{}
	for {
		for path, s := range sessions {
			// Inode numbers are reused, so a socket that was replaced shows only in its time.
			if now, err := os.Stat(path); err != nil || !os.SameFile(now, s.socket) || !now.ModTime().Equal(s.socket.ModTime()) {
				s.end()
				delete(sessions, path)
			}
		}
		entries, _ := os.ReadDir(dir) // no folder, no plugins
		for _, entry := range entries {
			path := filepath.Join(dir, entry.Name())
			if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeSocket && sessions[path].end == nil {
				ctx, end := context.WithCancel(ctx)
				sessions[path] = session{info, end}
				wg.Go(func() { keepTrying(ctx, log, path, handlers) })
			}
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changes:
		case err := <-overflows:
			log.Warn("watching for plugins; reading their folder again", zap.Error(err))
		case <-time.After(period):
		}
	}
}

func keepTrying(ctx context.Context, log *zap.Logger, path string, handlers map[string]Handler) {
	for pause := 100 * time.Millisecond; ; pause = min(2*pause, time.Minute) {
		err := register(ctx, path, handlers)
		if err == nil {
			log.Info("registered a plugin", zap.String("socket", path))
			return
		}
		if pause > 200*time.Millisecond { // a socket exists a moment before it answers
			log.Warn("cannot register a plugin; trying again", zap.String("socket", path), zap.Error(err))
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func register(ctx context.Context, path string, handlers map[string]Handler) error {
	conn, err := cri.Dial(path, callTimeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	client := registration.NewRegistrationClient(conn)
	info, err := client.GetInfo(ctx, &registration.InfoRequest{})
	if err != nil {
		return err
	}
	if info.Endpoint == "" {
		info.Endpoint = path
	}
	err = fmt.Errorf("kermo-kubelet does not support plugins of type %s", info.Type)
	if handle := handlers[info.Type]; handle != nil {
		err = handle(ctx, info)
	}
	outcome := &registration.RegistrationStatus{PluginRegistered: err == nil}
	if err != nil {
		outcome.Error = err.Error()
	}
	_, _ = client.NotifyRegistrationStatus(ctx, outcome) // a registrar may exit on the news
	return err
}
