//! RDMA netlink: the headers of `linux/netlink.h`, and the part of `rdma/rdma_netlink.h` that the emulator answers.
#![allow(missing_docs)]

layouts! {
    pub struct nlmsghdr: 16 {
        pub nlmsg_len: u32,
        pub nlmsg_type: u16,
        pub nlmsg_flags: u16,
        pub nlmsg_seq: u32,
        pub nlmsg_pid: u32,
    }

    pub struct nlattr: 4 {
        pub nla_len: u16,
        pub nla_type: u16,
    }
}

/// A message's type has its command in this many bits, and its client above them.
pub const RDMA_NL_OP_BITS: u32 = 10;
pub const RDMA_NL_NLDEV: u16 = 5;
pub const RDMA_NODE_IB_CA: u8 = 1;

pub const RDMA_NLDEV_CMD_GET: u16 = 1;
pub const RDMA_NLDEV_CMD_SET: u16 = 2;
pub const RDMA_NLDEV_CMD_NEWLINK: u16 = 3;
pub const RDMA_NLDEV_CMD_DELLINK: u16 = 4;
pub const RDMA_NLDEV_CMD_PORT_GET: u16 = 5;
pub const RDMA_NLDEV_CMD_SYS_GET: u16 = 6;
pub const RDMA_NLDEV_CMD_SYS_SET: u16 = 7;
pub const RDMA_NLDEV_CMD_RES_GET: u16 = 9;
pub const RDMA_NLDEV_CMD_RES_QP_GET: u16 = 10;
pub const RDMA_NLDEV_CMD_RES_CM_ID_GET: u16 = 11;
pub const RDMA_NLDEV_CMD_RES_CQ_GET: u16 = 12;
pub const RDMA_NLDEV_CMD_RES_MR_GET: u16 = 13;
pub const RDMA_NLDEV_CMD_RES_PD_GET: u16 = 14;
pub const RDMA_NLDEV_CMD_GET_CHARDEV: u16 = 15;
pub const RDMA_NLDEV_CMD_STAT_SET: u16 = 16;
pub const RDMA_NLDEV_CMD_STAT_GET: u16 = 17;
pub const RDMA_NLDEV_CMD_STAT_DEL: u16 = 18;
pub const RDMA_NLDEV_CMD_RES_CTX_GET: u16 = 22;
pub const RDMA_NLDEV_CMD_RES_SRQ_GET: u16 = 23;

pub const RDMA_NLDEV_ATTR_DEV_INDEX: u16 = 1;
pub const RDMA_NLDEV_ATTR_DEV_NAME: u16 = 2;
pub const RDMA_NLDEV_ATTR_PORT_INDEX: u16 = 3;
pub const RDMA_NLDEV_ATTR_CAP_FLAGS: u16 = 4;
pub const RDMA_NLDEV_ATTR_FW_VERSION: u16 = 5;
pub const RDMA_NLDEV_ATTR_NODE_GUID: u16 = 6;
pub const RDMA_NLDEV_ATTR_SYS_IMAGE_GUID: u16 = 7;
pub const RDMA_NLDEV_ATTR_SUBNET_PREFIX: u16 = 8;
pub const RDMA_NLDEV_ATTR_LID: u16 = 9;
pub const RDMA_NLDEV_ATTR_SM_LID: u16 = 10;
pub const RDMA_NLDEV_ATTR_LMC: u16 = 11;
pub const RDMA_NLDEV_ATTR_PORT_STATE: u16 = 12;
pub const RDMA_NLDEV_ATTR_PORT_PHYS_STATE: u16 = 13;
pub const RDMA_NLDEV_ATTR_DEV_NODE_TYPE: u16 = 14;
pub const RDMA_NLDEV_ATTR_RES_SUMMARY: u16 = 15;
pub const RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY: u16 = 16;
pub const RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_NAME: u16 = 17;
pub const RDMA_NLDEV_ATTR_RES_SUMMARY_ENTRY_CURR: u16 = 18;
pub const RDMA_NLDEV_ATTR_RES_QP: u16 = 19;
pub const RDMA_NLDEV_ATTR_RES_QP_ENTRY: u16 = 20;
pub const RDMA_NLDEV_ATTR_RES_LQPN: u16 = 21;
pub const RDMA_NLDEV_ATTR_RES_RQPN: u16 = 22;
pub const RDMA_NLDEV_ATTR_RES_RQ_PSN: u16 = 23;
pub const RDMA_NLDEV_ATTR_RES_SQ_PSN: u16 = 24;
pub const RDMA_NLDEV_ATTR_RES_PATH_MIG_STATE: u16 = 25;
pub const RDMA_NLDEV_ATTR_RES_TYPE: u16 = 26;
pub const RDMA_NLDEV_ATTR_RES_STATE: u16 = 27;
pub const RDMA_NLDEV_ATTR_RES_PID: u16 = 28;
pub const RDMA_NLDEV_ATTR_RES_CM_ID: u16 = 30;
pub const RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY: u16 = 31;
pub const RDMA_NLDEV_ATTR_RES_PS: u16 = 32;
pub const RDMA_NLDEV_ATTR_RES_SRC_ADDR: u16 = 33;
pub const RDMA_NLDEV_ATTR_RES_DST_ADDR: u16 = 34;
pub const RDMA_NLDEV_ATTR_RES_CQ: u16 = 35;
pub const RDMA_NLDEV_ATTR_RES_CQ_ENTRY: u16 = 36;
pub const RDMA_NLDEV_ATTR_RES_CQE: u16 = 37;
pub const RDMA_NLDEV_ATTR_RES_USECNT: u16 = 38;
pub const RDMA_NLDEV_ATTR_RES_MR: u16 = 40;
pub const RDMA_NLDEV_ATTR_RES_MR_ENTRY: u16 = 41;
pub const RDMA_NLDEV_ATTR_RES_MRLEN: u16 = 45;
pub const RDMA_NLDEV_ATTR_RES_PD: u16 = 46;
pub const RDMA_NLDEV_ATTR_RES_PD_ENTRY: u16 = 47;
pub const RDMA_NLDEV_ATTR_NDEV_INDEX: u16 = 50;
pub const RDMA_NLDEV_ATTR_NDEV_NAME: u16 = 51;
pub const RDMA_NLDEV_ATTR_RES_PDN: u16 = 60;
pub const RDMA_NLDEV_ATTR_RES_CQN: u16 = 61;
pub const RDMA_NLDEV_ATTR_RES_MRN: u16 = 62;
pub const RDMA_NLDEV_ATTR_RES_CM_IDN: u16 = 63;
pub const RDMA_NLDEV_ATTR_RES_CTXN: u16 = 64;
pub const RDMA_NLDEV_SYS_ATTR_NETNS_MODE: u16 = 66;
pub const RDMA_NLDEV_ATTR_DEV_PROTOCOL: u16 = 67;
pub const RDMA_NLDEV_ATTR_CHARDEV_TYPE: u16 = 69;
pub const RDMA_NLDEV_ATTR_CHARDEV_NAME: u16 = 70;
pub const RDMA_NLDEV_ATTR_CHARDEV_ABI: u16 = 71;
pub const RDMA_NLDEV_ATTR_CHARDEV: u16 = 72;
pub const RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID: u16 = 73;
pub const RDMA_NLDEV_ATTR_STAT_RES: u16 = 75;
pub const RDMA_NLDEV_ATTR_STAT_HWCOUNTERS: u16 = 80;
pub const RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY: u16 = 81;
pub const RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME: u16 = 82;
pub const RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE: u16 = 83;
pub const RDMA_NLDEV_ATTR_DEV_DIM: u16 = 84;
pub const RDMA_NLDEV_ATTR_RES_CTX: u16 = 86;
pub const RDMA_NLDEV_ATTR_RES_CTX_ENTRY: u16 = 87;
pub const RDMA_NLDEV_ATTR_RES_SRQ: u16 = 88;
pub const RDMA_NLDEV_ATTR_RES_SRQ_ENTRY: u16 = 89;
pub const RDMA_NLDEV_ATTR_RES_SRQN: u16 = 90;
pub const RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK: u16 = 93;
