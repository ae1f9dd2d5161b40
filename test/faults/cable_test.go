//go:build faults

package faults

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"kermo.dev/test/internal/harness"
	"kermo.dev/test/internal/localcluster"
)

// lengthenCable delays every frame between a host and the switch. Not every kernel has netem, so
// the host's cable is taken out of the switch, and this process carries the frames to a spare port.
func lengthenCable(t *testing.T, host string, by time.Duration) (undo func()) {
	all := processes()
	hub := all[slices.IndexFunc(all, func(p process) bool { return p.is("kermoadm") && slices.Contains(p.args, "hub") })]
	inSwitch := func(work func() error) {
		harness.Must(t, localcluster.InNetwork(fmt.Sprintf("/proc/%d/ns/net", hub.pid), work))
	}
	var cable netlink.Link
	var ends [2]*os.File
	spare := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: host + "-spare"}
	inSwitch(func() (err error) {
		if cable, err = netlink.LinkByName(host); err != nil {
			return err
		}
		spare.Name, spare.MasterIndex, spare.Flags = host+"-port", cable.Attrs().MasterIndex, net.FlagUp
		if err := netlink.LinkAdd(spare); err != nil {
			return err
		}
		peer, err := netlink.LinkByName(spare.PeerName)
		for i, link := range []netlink.Link{cable, peer} {
			if err == nil {
				ends[i], err = tap(link)
			}
		}
		return errors.Join(err, netlink.LinkSetNoMaster(cable))
	})
	carriers := newCrew(t)
	carry(carriers, ends[0], ends[1], by)
	carry(carriers, ends[1], ends[0], by)
	return func() {
		inSwitch(func() error {
			return errors.Join(netlink.LinkDel(spare), netlink.LinkSetARPOn(cable), netlink.LinkSetMasterByIndex(cable, spare.MasterIndex))
		})
		carriers.stop()
	}
}

// tap returns the frames that arrive on a link, with the header that keeps offloaded ones whole.
func tap(link netlink.Link) (*os.File, error) {
	const everyProtocol = unix.ETH_P_ALL << 8 // in network order
	socket, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(socket), link.Attrs().Name), errors.Join(
		netlink.LinkSetARPOff(link), // or the switch's own address would answer there
		netlink.LinkSetUp(link),
		unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.SetsockoptInt(socket, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: link.Attrs().Index}),
	)
}

func carry(carriers *crew, from, to *os.File, by time.Duration) {
	type frame struct {
		data []byte
		due  time.Time
	}
	onTheWay, buffer := make(chan frame, 4096), make([]byte, 1<<17)
	context.AfterFunc(carriers.ctx, func() { from.Close() })
	carriers.group.Go(func() {
		defer close(onTheWay)
		for carriers.ctx.Err() == nil {
			if n, err := from.Read(buffer); err == nil {
				onTheWay <- frame{slices.Clone(buffer[:n]), time.Now().Add(by)}
			}
		}
	})
	carriers.group.Go(func() {
		for f := range onTheWay {
			time.Sleep(time.Until(f.due))
			_, _ = to.Write(f.data) // a cable may lose a frame
		}
	})
}
