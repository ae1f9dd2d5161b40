package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Verify returns an error if someone added to the table or took from it, and then the next Commit replaces it.
// It counts rules, and if thorough also elements. While nobody else writes any nftables rule it costs one
// netlink message. Call it only with nothing left to commit.
func (t *Table) Verify(thorough bool) error {
	now, err := generation()
	if err != nil {
		return err
	}
	if now != t.rulesGood {
		if err = t.verifyRules(); err == nil {
			t.rulesGood = now
		}
	}
	if err == nil && thorough && now != t.elementsGood {
		if err = t.verifyElements(); err == nil {
			t.elementsGood = now
		}
	}
	if err == nil || errors.Is(err, nl.ErrDumpInterrupted) { // the next call looks again
		return nil
	}
	t.loaded = false
	return fmt.Errorf("nftables table %s: %w", t, err)
}

func (t *Table) verifyRules() error {
	want := 0
	for _, body := range t.chains.All() {
		for range strings.Lines(body.rules) {
			want++
		}
	}
	got := 0
	err := t.request(unix.NFT_MSG_GETRULE, unix.NLM_F_DUMP).ExecuteIter(unix.NETLINK_NETFILTER, 0, func([]byte) bool {
		got++
		return true
	})
	if err == nil && got != want {
		err = fmt.Errorf("it has %d rules in place of %d", got, want)
	}
	return err
}

func (t *Table) verifyElements() error {
	want := map[string]int{}
	for e := range t.elements.All() {
		want[e.set]++
	}
	for name, set := range t.sets.All() {
		if set.Learned {
			continue
		}
		got, err := t.countElements(name)
		if err != nil {
			return fmt.Errorf("reading set %s: %w", name, err)
		}
		if got != want[name] {
			return fmt.Errorf("set %s has %d elements in place of %d", name, got, want[name])
		}
	}
	return nil
}

func (t *Table) countElements(set string) (count int, err error) {
	request := t.request(unix.NFT_MSG_GETSETELEM, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(unix.NFTA_SET_ELEM_LIST_SET, nl.ZeroTerminated(set)))
	err = request.ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		elements, _ := nl.ParseRouteAttr(attribute(message, unix.NFTA_SET_ELEM_LIST_ELEMENTS))
		count += len(elements)
		return true
	})
	return count, err
}

func (t *Table) exists() bool {
	_, err := t.request(unix.NFT_MSG_GETTABLE, 0).Execute(unix.NETLINK_NETFILTER, 0)
	return err == nil
}

// HasChain reports whether the kernel's table has the chain. It needs no nft program.
func HasChain(family, table, chain string) bool {
	request := NewTable(family, table).request(unix.NFT_MSG_GETCHAIN, 0)
	request.AddData(nl.NewRtAttr(unix.NFTA_CHAIN_NAME, nl.ZeroTerminated(chain)))
	_, err := request.Execute(unix.NETLINK_NETFILTER, 0)
	return err == nil
}

var families = map[string]uint8{"ip": unix.NFPROTO_IPV4, "ip6": unix.NFPROTO_IPV6, "inet": unix.NFPROTO_INET}

// request starts a question about the table. In every such message the table's name is attribute 1.
func (t *Table) request(message, flags int) *nl.NetlinkRequest {
	request := newRequest(message, flags, families[t.family])
	request.AddData(nl.NewRtAttr(unix.NFTA_TABLE_NAME, nl.ZeroTerminated(t.name)))
	return request
}

func newRequest(message, flags int, family uint8) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|message, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: unix.NFNETLINK_V0})
	return request
}

// generation returns the number that the kernel raises with each transaction on any table.
func generation() (uint32, error) {
	answers, err := newRequest(unix.NFT_MSG_GETGEN, 0, unix.AF_UNSPEC).Execute(unix.NETLINK_NETFILTER, 0)
	if err != nil {
		return 0, fmt.Errorf("reading the ruleset's generation: %w", err)
	}
	for _, answer := range answers {
		if id := attribute(answer, unix.NFTA_GEN_ID); len(id) == 4 {
			return binary.BigEndian.Uint32(id), nil
		}
	}
	return 0, errors.New("the kernel's answer holds no ruleset generation")
}

func attribute(message []byte, kind uint16) []byte {
	attributes, _ := nl.ParseRouteAttr(message[min(nl.SizeofNfgenmsg, len(message)):])
	for _, a := range attributes {
		if a.Attr.Type&nl.NLA_TYPE_MASK == kind {
			return a.Value
		}
	}
	return nil
}
