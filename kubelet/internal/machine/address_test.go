package machine

import (
	"net"
	"testing"
)

func TestALoadBalancersAddressIsNotTakenForTheNodes(t *testing.T) {
	const table = `fd000001000000000000000000000200 02 80 00 a2     eth0
fd000002000000000000000000000011 03 40 00 80     eth1
fe800000000000000000000000000001 02 40 20 80     eth0
fd000001000000000000000000000011 02 40 00 80     eth0
fd000003000000000000000000000011 04 40 00 a0     eth2
`
	var all []net.IP
	for _, text := range []string{"10.0.1.11", "fd00:2::11", "fd00:1::200", "fd00:1::11", "fd00:3::11"} {
		all = append(all, net.ParseIP(text))
	}
	for found, want := range map[string]string{
		"fd00:1::200": "fd00:1::11", "fd00:1::11": "fd00:1::11", "10.0.1.11": "10.0.1.11", "fd00:3::11": "fd00:3::11",
	} {
		if got := avoidDeprecated(net.ParseIP(found), all, table); got.String() != want {
			t.Errorf("%s gives %s, want %s", found, got, want)
		}
	}
}
