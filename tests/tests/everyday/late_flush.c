/* The end of an MPICH job: one process tears its QP down while its peer, a moment late, flushes an unsignaled write. */
#include "loopback.h"

#include <sys/socket.h>

int main(int count, char **arguments)
{
	int ends[2];
	CHECK(count == 2 && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
	int is_late = fork() != 0, other = ends[is_late];
	struct loopback link = open_loopback();
	struct ibv_qp_init_attr init = {
		.send_cq = link.send_cq, .recv_cq = link.send_cq, .qp_type = IBV_QPT_RC, .cap = { 2, 1, 1, 1, 0 },
	};
	struct ibv_qp *qp = ibv_create_qp(link.pd, &init);
	uint32_t peer;
	char token;
	CHECK(qp && write(other, &qp->qp_num, 4) == 4 && read(other, &peer, 4) == 4);
	connect_qp(qp, peer);
	CHECK(write(other, "", 1) == 1 && read(other, &token, 1) == 1);

	struct ibv_send_wr *bad, empty_write = { .opcode = IBV_WR_RDMA_WRITE };
	if (is_late)
		CHECK(!ibv_post_send(qp, &empty_write, &bad));
	CHECK(write(other, "", 1) == 1 && read(other, &token, 1) == 1);
	if (!is_late) {
		if (!strcmp(arguments[1], "modify"))
			CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
		CHECK(!ibv_destroy_qp(qp) && write(other, "", 1) == 1);
		return 0;
	}
	if (strcmp(arguments[1], "never")) {
		usleep(10000);
		empty_write.send_flags = IBV_SEND_SIGNALED;
		CHECK(!ibv_post_send(qp, &empty_write, &bad));
		complete(link.send_cq);
	}
	CHECK(read(other, &token, 1) == 1);
}
