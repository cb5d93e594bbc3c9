/* Leaves sends waiting for a receive on one QP and receives on it too, and then runs a shell command.
 * Before the command it may be given a number of further QPs to create. */
#include "loopback.h"

int main(int count, char **arguments)
{
	struct loopback link = open_loopback();
	struct ibv_qp_init_attr init = {
		.send_cq = link.send_cq, .recv_cq = link.send_cq, .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 },
	};
	for (int more = count > 2 ? atoi(arguments[1]) : 0; more > 0; more--)
		CHECK(ibv_create_qp(link.pd, &init));
	memset(link.source, 0, BUFFER_BYTES);
	for (int i = 0; i < 3; i++)
		post_send(&link, IBV_WR_SEND, 32, IBV_SEND_INLINE, NULL);
	struct loopback reversed = link;
	reversed.receiver = link.sender;
	for (int i = 0; i < 5; i++)
		post_recv(&reversed);
	printf("%d %u %u %d\n", getpid(), link.sender->qp_num, link.receiver->qp_num, ibv_get_device_index(link.context->device));
	fflush(stdout);
	return system(arguments[count - 1]) != 0;
}
