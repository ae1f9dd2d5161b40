package service

import (
	"context"
	"encoding/json"
	"strconv"

	"kermo.dev/bootstrap/internal/control"
	"kermo.dev/bootstrap/internal/files"
)

// InitSocket is where the first process of a local node takes requests. It is on the node's disk,
// so that the host reaches it too.
const InitSocket = "/var/lib/kermo/init.sock"

const unitFolder = "/etc/kermo/services"

func unitPath(name string) string { return unitFolder + "/" + name + ".json" }
func logPath(name string) string  { return "/var/log/" + name + ".log" }

// nodeInit is the client of RunInit.
type nodeInit struct{}

func (nodeInit) Enable(_ context.Context, unit Unit) error {
	data, err := json.MarshalIndent(unit, "", "  ")
	if err != nil {
		return err
	}
	if err := files.Write(unitPath(unit.Name), data, 0o644); err != nil {
		return err
	}
	_, err = control.Call(InitSocket, control.Request{Verb: "start", Object: unit.Name})
	return err
}

func (nodeInit) Disable(_ context.Context, name string) error {
	if err := files.Remove(unitPath(name)); err != nil {
		return err
	}
	_, err := control.Call(InitSocket, control.Request{Verb: "stop", Object: name})
	return err
}

func (nodeInit) Restart(_ context.Context, name string) error {
	if _, err := control.Call(InitSocket, control.Request{Verb: "stop", Object: name}); err != nil {
		return err
	}
	_, err := control.Call(InitSocket, control.Request{Verb: "start", Object: name})
	return err
}

func (nodeInit) Process(_ context.Context, name string) (int, error) {
	pid, err := control.Call(InitSocket, control.Request{Verb: "process", Object: name})
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(pid)
}

func (nodeInit) Has(name string) bool { return files.Exists(unitPath(name)) }

func (nodeInit) Logs(name string) string { return logPath(name) }
