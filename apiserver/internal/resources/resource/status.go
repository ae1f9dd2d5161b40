package resource

import (
	"slices"

	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"kermo.dev/apiserver/internal/resources/check"
	"kermo.dev/apiserver/internal/resources/declare"
	"kermo.dev/apiserver/internal/resources/gate"
	"kermo.dev/apiserver/internal/rest"
)

type result = resourcev1.DeviceRequestAllocationResult

func results(c *claim) []result {
	if c.Status.Allocation == nil {
		return nil
	}
	return c.Status.Allocation.Devices.Results
}

func allocated(c *claim, d resourcev1.AllocatedDeviceStatus) bool {
	return slices.ContainsFunc(results(c), func(r result) bool { return r.Driver == d.Driver && r.Pool == d.Pool && r.Device == d.Device })
}

var statusGates = gate.Off[claim]{
	{Name: "DRADeviceBindingConditions", Fields: "allocationTimestamp and binding conditions", Sweep: func(s *gate.Sweep, c *claim) {
		if c.Status.Allocation != nil {
			gate.Value(s, &c.Status.Allocation.AllocationTimestamp)
		}
		for i := range results(c) {
			gate.List(s, &results(c)[i].BindingConditions)
			gate.List(s, &results(c)[i].BindingFailureConditions)
		}
	}},
	{Name: "DRAConsumableCapacity", Fields: "shareID and consumedCapacity", Sweep: func(s *gate.Sweep, c *claim) {
		for i := range results(c) {
			gate.Value(s, &results(c)[i].ShareID)
			gate.Map(s, &results(c)[i].ConsumedCapacity)
		}
		for i := range c.Status.Devices {
			gate.Value(s, &c.Status.Devices[i].ShareID)
		}
	}},
}

func prepareStatus(call *rest.Call, c, old *claim) {
	declare.KeepMetadata(call, c, old)
	statusGates.Drop(call, c, old)
	// Whoever takes a device away need not know what its driver had reported of it.
	c.Status.Devices = slices.DeleteFunc(c.Status.Devices, func(d resourcev1.AllocatedDeviceStatus) bool { return allocated(old, d) && !allocated(c, d) })
}

var statusRules = declare.Rules[claim]{Always: checkStatus, OnUpdate: func(f check.Field, c, old *claim) {
	if c.Status.Allocation != nil && old.Status.Allocation != nil {
		check.Immutable(f.At("status.allocation"), c.Status.Allocation, old.Status.Allocation)
	} else if c.Status.Allocation != nil {
		checkAllocation(f.At("status.allocation"), c.Status.Allocation, &c.Spec.Devices)
	}
	f.At("status.reservedFor").ForbidIf(c.DeletionTimestamp != nil && slices.ContainsFunc(c.Status.ReservedFor, func(r resourcev1.ResourceClaimConsumerReference) bool {
		return !slices.Contains(old.Status.ReservedFor, r)
	}), "a deleted claim takes no new users")
}}

func isAdmin(r result) bool { return ptr.Deref(r.AdminAccess, false) }

func adminResults(call *rest.Call, c, old *claim) field.ErrorList {
	return check.Run(func(f check.Field) {
		for f, r := range check.Each(f.At("status.allocation.devices.results"), results(c)) {
			if isAdmin(*r) && !slices.ContainsFunc(results(old), isAdmin) {
				needAdminNamespace(call, f.At("adminAccess"))
			}
		}
	}).Errors
}

func checkStatus(f check.Field, c *claim) {
	f, s := f.At("status"), &c.Status
	f.At("reservedFor").MaxItems(len(s.ReservedFor), 256)
	f.At("reservedFor").ForbidIf(len(s.ReservedFor) > 0 && s.Allocation == nil, "only an allocated claim can be reserved")
	var users check.Seen[types.UID]
	for f, user := range check.Each(f.At("reservedFor"), s.ReservedFor) {
		f.At("resource").Need(user.Resource)
		f.At("name").Need(user.Name)
		f.At("uid").Need(string(user.UID))
		users.Unique(f.At("uid"), user.UID)
	}
	var reported check.Seen[[3]string]
	for f, d := range check.Each(f.At("devices"), s.Devices) {
		checkDeviceName(f, d.Driver, d.Pool, d.Device)
		reported.Unique(f.At("deviceID"), [3]string{d.Driver, d.Pool, d.Device})
		if !allocated(c, *d) {
			f.Invalid(d.Device, "is not allocated to the claim")
		}
		checkReport(f, d)
	}
}

func checkDeviceName(f check.Field, driver, pool, device string) {
	f.At("driver").DriverName(driver)
	checkPoolName(f.At("pool"), pool)
	f.At("device").Is(device, check.Label)
}

func checkAllocation(f check.Field, a *resourcev1.AllocationResult, asked *devices) {
	f.At("nodeSelector").NodeSelector(a.NodeSelector)
	f.At("devices.results").MaxItems(len(a.Devices.Results), maxList)
	for f, r := range check.Each(f.At("devices.results"), a.Devices.Results) {
		checkRequestName(f.At("request"), r.Request, asked)
		checkDeviceName(f, r.Driver, r.Pool, r.Device)
	}
	f.At("devices.config").MaxItems(len(a.Devices.Config), 2*maxList)
	for f, config := range check.Each(f.At("devices.config"), a.Devices.Config) {
		check.NeedOneOf(f.At("source"), config.Source, "FromClaim", "FromClass")
		checkRequestNames(f.At("requests"), config.Requests, asked)
		checkConfig(f, config.DeviceConfiguration)
	}
}

// checkReport checks what a driver says of a device that it has prepared.
func checkReport(f check.Field, d *resourcev1.AllocatedDeviceStatus) {
	f.At("conditions").MaxItems(len(d.Conditions), 8)
	f.At("conditions").Conditions(d.Conditions)
	if d.Data != nil && len(d.Data.Raw) > 0 {
		checkDocument(f.At("data"), d.Data.Raw)
	}
	f, network := f.At("networkData"), d.NetworkData
	if network == nil {
		return
	}
	f.At("interfaceName").MaxBytes(len(network.InterfaceName), 256)
	f.At("hardwareAddress").MaxBytes(len(network.HardwareAddress), 128)
	f.At("ips").MaxItems(len(network.IPs), 16)
	var ips check.Seen[string]
	for f, ip := range check.Each(f.At("ips"), network.IPs) {
		f.Add(validation.IsValidInterfaceAddress(f.Path(), *ip)...)
		ips.Unique(f, *ip)
	}
}
