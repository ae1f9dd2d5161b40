//go:build peer

package e2e

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

func TestUpstreamsDaemonsAndClientsOnKermosAPIServer(t *testing.T) {
	upstream := []string{"scheduler", "controller-manager", "kubelet", "proxy"}
	c := cluster{localcluster.Up(t, localcluster.Options{Workers: 2, Upstream: upstream})}
	c.runSteps(t, []step{
		{"the example runs on both workers", cluster.exampleRuns},
		{"the Service reaches every pod from every node", cluster.serviceReachesAll},
		{"exec, attach and port-forward work over WebSocket and SPDY", cluster.streamsWork},
		{"the Python client lists, watches, resumes and execs", cluster.pythonClientWorks},
		{"k9s browses the cluster", cluster.k9sBrowses},
		{"a changed template rolls out", cluster.templateRollsOut},
		{"kubectl deletes the example", cluster.exampleIsDeleted},
	})
}

// converse starts a command that runs until the test ends, and returns its input and its lines of output.
func converse(t *testing.T, command *exec.Cmd) (io.Writer, *bufio.Scanner) {
	input, err := command.StdinPipe()
	harness.Must(t, err)
	output, err := command.StdoutPipe()
	harness.Must(t, err)
	command.Stderr = os.Stderr
	harness.Must(t, command.Start())
	t.Cleanup(func() {
		_ = command.Process.Kill() // it may have ended
		_ = command.Wait()
	})
	return input, bufio.NewScanner(output)
}

func (c cluster) streamsWork(t *testing.T) {
	pod := c.awaitWeb(t, 3)[0].Name
	c.Kubectl(t, "run", "parrot", "--image", localcluster.DemoImage, "--stdin", "--attach=false", "--", "cat")
	c.Kubectl(t, "wait", "pod/parrot", "--for=condition=Ready", "--timeout=90s")
	for _, webSockets := range []string{"true", "false"} {
		t.Setenv("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", webSockets)
		t.Setenv("KUBECTL_PORT_FORWARD_WEBSOCKETS", webSockets)

		cat := c.KubectlCommand(t, "exec", "-i", pod, "--", "demo", "cat")
		cat.Stdin = strings.NewReader("in and out")
		if out, err := localcluster.Run(cat); err != nil || out != "in and out" {
			t.Errorf("WebSockets %s: exec gave %q: %v", webSockets, out, err)
		}
		_, err := localcluster.Run(c.KubectlCommand(t, "exec", pod, "--", "demo", "exit", "7"))
		mustFail(t, err, "exit code 7")

		input, lines := converse(t, c.KubectlCommand(t, "attach", "-i", "--quiet", "parrot"))
		fmt.Fprintln(input, "hello", webSockets)
		if lines.Scan(); lines.Text() != "hello "+webSockets {
			t.Errorf("WebSockets %s: attach gave %q", webSockets, lines.Text())
		}

		port := harness.Port()
		_, lines = converse(t, c.KubectlCommand(t, "port-forward", pod, fmt.Sprint(port, ":8080")))
		lines.Scan() // it listens
		if answer, err := localcluster.Get(nil, fmt.Sprint("http://127.0.0.1:", port)); err != nil || answer != pod {
			t.Errorf("WebSockets %s: port-forward gave %q: %v", webSockets, answer, err)
		}
	}
	c.Kubectl(t, "delete", "pod", "parrot", "--now")
}

func (c cluster) pythonClientWorks(t *testing.T) {
	out, err := localcluster.Run(exec.CommandContext(t.Context(), harness.PeerBin(t, "python"), "testdata/client.py", c.Kubeconfig))
	harness.Must(t, err)
	if want := "listed 3\nwatched ADDED first\nwatched ADDED second\nran from python"; out != want {
		t.Errorf("it printed:\n%s\nwant:\n%s", out, want)
	}
}

func (c cluster) k9sBrowses(t *testing.T) {
	home := t.TempDir()
	screen := filepath.Join(home, "screen")
	k9s := exec.Command("script", "--quiet", "--flush", "--command",
		`stty rows 50 cols 200; "$PROGRAM" --readonly --splashless -n default`, screen)
	k9s.Env = append(os.Environ(), "HOME="+home, "K9S_CONFIG_DIR="+home, "K9S_LOGS_DIR="+home, "TERM=xterm", "SHELL=/bin/sh",
		"PROGRAM="+harness.PeerBin(t, "k9s"), "KUBECONFIG="+c.Kubeconfig)
	harness.WriteFile(t, filepath.Join(home, "config.yaml"), "k9s: {skipLatestRevCheck: true}")
	keys, lines := converse(t, k9s)
	go func() {
		for lines.Buffer(nil, 16<<20); lines.Scan(); { // script also copies the screen here, and would block
		}
	}()
	for _, view := range []struct{ keys, shows string }{
		{"", c.awaitWeb(t, 3)[0].Name[len("web-"):]},
		{":services\r", "30080"},
		{":nodes\r", "control-plane"},
	} {
		fmt.Fprint(keys, view.keys)
		harness.Eventually(t, "k9s shows "+view.shows, func() error {
			if shown, err := os.ReadFile(screen); !strings.Contains(string(shown), view.shows) {
				return fmt.Errorf("the screen ends in %q (error %v)", shown[max(0, len(shown)-500):], err) //nolint:errorlint // err is mostly nil
			}
			return nil
		})
	}
}
