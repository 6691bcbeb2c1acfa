# The names of the mount options that the chart accepts in a class, as mount(8), ext4(5), xfs(5) and nfs(5) have them.
# Each may also start with "no". Whether a node's kernel takes one, and its value, shows in helm test.
any: >-
  _netdev async atime auto comment context defaults defcontext dev diratime dirsync exec fail fscontext iversion
  lazytime loud mand relatime ro rootcontext rw seclabel silent strictatime suid symfollow sync user users
ext4: >-
  abort acl auto_da_alloc barrier block_validity bsddf bsdgroups commit data data_err dax debug delalloc dioread_lock
  dioread_nolock discard errors grpid grpjquota grpquota i_version init_itable inlinecrypt inode_readahead_blks
  journal_async_commit journal_checksum journal_dev journal_ioprio journal_path jqfmt load max_batch_time
  max_dir_size_kb mb_optimize_scan mbcache min_batch_time minixdf _mbcache _prefetch_block_bitmaps
  prefetch_block_bitmaps prjquota quota recovery resgid resuid sb stripe sysvgroups uid32 user_xattr usrjquota
  usrquota warn_on_error
xfs: >-
  align allocsize attr2 bsdgroups dax discard filestreams gqnoenforce gquota grpid grpquota ikeep inode32 inode64
  largeio lifetime logbsize logbufs logdev max_atomic_write max_open_zones pqnoenforce pquota prjquota qnoenforce
  quota recovery rtdev sunit swalloc swidth sysvgroups uqnoenforce uquota usrquota uuid wsync
nfs: >-
  ac acdirmax acdirmin acl acregmax acregmin actimeo addr alignwrite bsize cert_serial clientaddr cto fatal_neterrors
  fg fsc hard intr local_lock lock lookupcache max_connect migration minorversion mountaddr mounthost mountport
  mountprog mountproto mountvers namlen nconnect nfsprog nfsvers port posix privkey_serial proto rdirplus rdma
  resvport retrans retry rsize sec sharecache sloppy soft softerr softreval tcp timeo trunkdiscovery udp v2 v3 v4 v4.0
  v4.1 v4.2 vers write wsize xprtsec
