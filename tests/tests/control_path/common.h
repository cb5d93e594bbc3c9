/* What the programs of this directory share. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <infiniband/verbs.h>

#define CHECK(condition) \
	((condition) ? (void)0 : (printf("line %d: %s does not hold; errno is %d\n", __LINE__, #condition, errno), exit(1)))

#define COUNT(array) (sizeof(array) / sizeof *(array))

static inline struct ibv_context *open_first_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	return context;
}

/* The address of the first port itself, by its RoCE v2 GID for IPv4. */
static inline struct ibv_ah_attr own_address(struct ibv_context *context)
{
	struct ibv_ah_attr address = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = 3, .hop_limit = 1 } };

	CHECK(ibv_query_gid(context, 1, address.grh.sgid_index, &address.grh.dgid) == 0);
	return address;
}

/* Connects an RC QP to itself. */
static inline void connect_to_itself(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num, .ah_attr = own_address(qp->context), .timeout = 14,
	};

	attr.qp_state = IBV_QPS_INIT;
	CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS) == 0);
	attr.qp_state = IBV_QPS_RTR;
	CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
	attr.qp_state = IBV_QPS_RTS;
	CHECK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
					       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
}
