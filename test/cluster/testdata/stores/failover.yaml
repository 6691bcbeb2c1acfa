failover: {enabled: true}
static: {nfs: true} # for a pod that must be left alone
