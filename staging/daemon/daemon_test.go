package daemon

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"strings"
	"testing"

	"go.uber.org/zap"
	"k8s.io/klog/v2"
)

func execute(args string) string {
	var out strings.Builder
	cmd := Program{
		Name: "test",
		Unsupported: []Unsupported{
			{Flags: []string{"tuning"}, Switches: []string{"turbo"}, Reason: "it is fixed"},
			{Flags: []string{"policy"}, Reason: "it would not be enforced", Refuse: true, Harmless: []string{"none"}},
		},
		Gates: map[string]bool{"Known": true},
		Run: func(_ context.Context, log *zap.Logger) error {
			log.Debug("in detail")
			klog.Info("from a library")
			return nil
		},
	}.command()
	cmd.SetArgs(append([]string{}, strings.Fields(args)...))
	cmd.SetOut(&out)
	cmd.SetErr(&out)
	err := cmd.Execute()
	return fmt.Sprint(&out, "error: ", err)
}

func TestFlagsAreFollowedWarnedAboutOrRefused(t *testing.T) {
	for _, c := range []struct{ args, want, not string }{
		{"", "from a library", "warn"},
		{"-v=2", "stopped", "in detail"},
		{"--v 4 --logging-format=json", `"msg":"in detail"`, "warn"},
		{"--version", "test v1.34.3+kermo", "starting"},
		{"--help", "--feature-gates", "turbo"},
		{"--turbo --tuning 3", "--turbo has no effect: it is fixed", "refused"},
		{"--policy=strict", "error: --policy is refused: it would not be enforced", "starting"},
		{"--check-flags --turbo", "--turbo has no effect", "starting"},
		{"--check-flags --policy=strict", "error: --policy is refused", "starting"},
		{"--policy=none", "stopped", "policy"},
		{"--feature-gates=Known=true,Other=true", "feature gate Other=true has no effect", "Known"},
		{"--feature-gates=Known=false", "feature gate Known=false has no effect", "refused"},
		{"--feature-gates=Known", "Name=true or Name=false", "starting"},
		{"--logging-format=xml", "must be text or json", "starting"},
		{"--unheard-of", "unknown flag", "starting"},
	} {
		if got := execute(c.args); !strings.Contains(got, c.want) || strings.Contains(got, c.not) {
			t.Errorf("%q should give %q and not %q:\n%s", c.args, c.want, c.not, got)
		}
	}
}

func TestReadyReachesSystemd(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "notify")
	systemd, err := net.ListenPacket("unixgram", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer systemd.Close()
	t.Setenv("NOTIFY_SOCKET", socket)
	Ready()
	message := make([]byte, 64)
	if n, _, err := systemd.ReadFrom(message); err != nil || string(message[:n]) != "READY=1" {
		t.Errorf("systemd got %q, %v", message[:n], err)
	}
}
