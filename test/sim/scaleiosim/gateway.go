package scaleiosim

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/hawser-csi/hawser/test/sim"
)

const domainID = "d0d0d0d000000001"

var poolIDs = map[string]string{Pool: "b0b0b0b000000001", UnpaddedPool: "b0b0b0b000000002"}

// A refusal is one of the array's return codes.
type refusal struct {
	code          int
	name, message string
}

var (
	notFound       = refusal{3, "NOT_FOUND", "Not found"}
	badParameter   = refusal{64, "PARAMETER_OUT_OF_RANGE", "Parameter out of range"}
	volumeNotFound = refusal{79, "VOL_NOT_FOUND", "Could not find the volume"}
	sdcNotFound    = refusal{80, "INI_NOT_FOUND", "Could not find the SDC"}
	alreadyMapped  = refusal{81, "VOL_ALREADY_MAPPED_TO_THIS_INI", "The volume is already mapped to this SDC"}
	notMapped      = refusal{84, "VOL_NOT_MAPPED_TO_INI", "The volume is not mapped to SDC"}
	nameInUse      = refusal{99, "VOL_NAME_IN_USE", "Volume name already in use. Please use a different name."}
	stillMapped    = refusal{104, "VOL_MAPPED", "Volume is mapped"}
	noDecrease     = refusal{133, "VOL_DECREASE_NOT_SUPPORTED", "Volume capacity can only be increased"}
	poolNotFound   = refusal{171, "STORAGE_POOL_NOT_FOUND", "Could not find Storage Pool"}
	tooLarge       = refusal{190, "VOL_SIZE_TOO_LARGE", "The volume size is too large"}
	removing       = refusal{212, "VOL_REMOVE_IN_PROGRESS", "A volume removal operation is currently in progress. "}
	illegalSize    = refusal{225, "VOL_SIZE_ILLEGAL", "The volume size is illegal"}
	longName       = refusal{226, "LONG_NAME", "The given name exceeds the allowed length of 31 characters."}
	invalidName    = refusal{227, "INVALID_NAME", "The given name contains invalid characters"}
	oneMappingOnly = refusal{
		297, "NOT_ALLOWED_MORE_THAN_ONE_MAPPING",
		"This volume is already mapped and may not be mapped to additional SDCs.",
	}
	noSpace       = refusal{300, "TOO_MUCH_THIN_CAPACITY", "Requested volume size exceeds the volume allocation limit"}
	internalError = refusal{1, "ERROR", "Error"}

	// Of these, only the numbers are known to be PowerFlex 4's.
	alreadyMappedToHost = refusal{4037, "ALREADY_MAPPED", "The volume is already mapped to this host"}
	notMappedToHost     = refusal{4039, "NOT_MAPPED", "The volume is not mapped to this host"}
)

// refuse answers in the shape of the gateway's version. Every refusal is a 500, not-found included.
func (a *Array) refuse(r refusal) sim.Answer {
	body := sim.Object{"message": r.message, "httpStatusCode": http.StatusInternalServerError, "errorCode": r.code}
	if a.since("4") {
		body["message"], body["errorCode"] = "Error with details", 0
		body["details"] = []sim.Object{{"error": r.name, "rc": r.code, "errorMessage": r.message}}
	}
	return sim.Answer{Status: http.StatusInternalServerError, Body: body}
}

// malformed fails the test over a request that no client should send.
func (a *Array) malformed(format string, args ...any) sim.Answer {
	err := fmt.Errorf(format, args...)
	a.Check(err)
	return sim.Answer{
		Status: http.StatusBadRequest, Body: sim.Object{
			"message": err.Error(), "httpStatusCode": http.StatusBadRequest, "errorCode": 0,
		},
	}
}

func (a *Array) routes() http.Handler {
	const system = "/api/instances/System::" + systemID
	mux := http.NewServeMux()
	get := func(path string, answer func() any) {
		mux.Handle("GET "+path, sim.Handle(a.Server, func(*http.Request, sim.None) sim.Answer {
			return sim.OK(answer())
		}))
	}
	get("/api/login", func() any { return a.newToken() })
	get("/api/version", func() any { return a.version })
	get("/api/types/System/instances", func() any {
		return []sim.Object{{"id": systemID, "name": System, "restrictedSdcModeEnabled": false}}
	})
	get(system+"/relationships/ProtectionDomain", func() any {
		return []sim.Object{{"id": domainID, "name": Domain, "systemId": systemID}}
	})
	get("/api/instances/ProtectionDomain::"+domainID+"/relationships/StoragePool", listPools)
	for _, id := range poolIDs {
		get("/api/instances/StoragePool::"+id+"/relationships/Statistics", func() any { return a.statistics(id) })
	}
	get("/api/types/Sdc/instances", a.listSDCs)
	get("/api/types/Volume/instances", a.listVolumes)
	mux.Handle("POST /api/types/Volume/instances", sim.Handle(a.Server, a.create))
	mux.Handle("POST /api/types/Volume/instances/action/queryIdByKey", sim.Handle(a.Server, a.queryID))
	mux.Handle("POST "+system+"/action/snapshotVolumes", sim.Handle(a.Server, a.snapshot))
	mux.Handle("GET /api/instances/{volume}", onVolume(a, func(v *volume, _ sim.None) sim.Answer {
		return sim.OK(a.show(v))
	}))
	const action = "POST /api/instances/{volume}/action/"
	mux.Handle(action+"removeVolume", onVolume(a, a.remove))
	mux.Handle(action+"setVolumeSize", onVolume(a, a.resize))
	mux.Handle(action+"addMappedSdc", onVolume(a, a.addMapping))
	mux.Handle(action+"removeMappedSdc", onVolume(a, a.removeMapping))
	mux.Handle(action+"setMappedSdcLimits", onVolume(a, a.setLimits))
	return a.authenticate(mux)
}

func onVolume[Body any](a *Array, handle func(*volume, Body) sim.Answer) http.Handler {
	return sim.Handle(a.Server, func(r *http.Request, body Body) sim.Answer {
		id, isVolume := strings.CutPrefix(r.PathValue("volume"), "Volume::")
		switch v := a.volumes[id]; {
		case !isVolume || len(id) != len(systemID):
			return a.malformed("%s does not name a volume", r.URL.Path)
		case v == nil:
			return a.refuse(volumeNotFound)
		case v.removing && r.Method != http.MethodGet:
			return a.refuse(removing)
		default:
			return handle(v, body)
		}
	})
}

func (a *Array) authenticate(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		user, password, _ := r.BasicAuth()
		allowed := a.tokens[password]
		if r.URL.Path == "/api/login" {
			allowed = user == Username && password == Password
		} else if a.since("4") && r.URL.Path != "/api/version" {
			allowed = a.tokens[strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")]
		}
		switch {
		case allowed:
			next.ServeHTTP(w, r)
		case a.since("4"):
			http.Error(w, "<html><head><title>401 Authorization Required</title></head></html>",
				http.StatusUnauthorized)
		default:
			sim.Answer{Status: http.StatusUnauthorized,
				Body: sim.Object{"message": "Unauthorized", "httpStatusCode": 401, "errorCode": 0}}.Send(w)
		}
	}
}

func listPools() any {
	var pools []sim.Object
	for name, id := range poolIDs {
		pools = append(pools, sim.Object{
			"id": id, "name": name, "protectionDomainId": domainID, "zeroPaddingEnabled": name != UnpaddedPool,
		})
	}
	return pools
}

func (a *Array) statistics(poolID string) any {
	stats := sim.Object{
		"maxCapacityInKb":                          Capacity >> 10,
		"capacityAvailableForVolumeAllocationInKb": a.free(poolID, "ThickProvisioned") >> 10,
	}
	if a.since("3") {
		stats["volumeAllocationLimitInKb"] = a.free(poolID, "ThinProvisioned") >> 10
	}
	return stats
}

func (a *Array) free(poolID, kind string) int64 {
	thick, thin := int64(Capacity), int64(10*Capacity)
	for _, v := range a.volumes {
		if v.pool == poolID {
			thin -= v.size
			if v.kind == "ThickProvisioned" {
				thick -= v.size
			}
		}
	}
	if kind == "ThickProvisioned" {
		return thick
	}
	return thin
}

func (a *Array) listSDCs() any {
	list := []sim.Object{}
	for _, s := range a.sdcs {
		state := map[bool]string{false: "Connected", true: "Disconnected"}[s.disconnected]
		list = append(list, sim.Object{
			"id": s.id, "sdcGuid": strings.ToLower(s.guid), "sdcIp": s.ip, "name": s.name, "sdcApproved": true,
			"mdmConnectionState": state,
		})
	}
	return list
}
