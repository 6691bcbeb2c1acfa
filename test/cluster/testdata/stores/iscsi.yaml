static: {iscsi: true}
