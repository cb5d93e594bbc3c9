/* Looks at a card's sysfs in the ways that libraries do, through the C library's own functions. */
#include "loopback.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

#define PORT "/sys/class/infiniband/mlx5_0/ports/1"

static long number_in(int descriptor)
{
	char text[32] = "";
	CHECK(pread(descriptor, text, sizeof text - 1, 0) > 0);
	return strtol(text, NULL, 0);
}

static int is_visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

/* As Mooncake and UCX do. */
static void show_pci_function(const char *device)
{
	char path[PATH_MAX + 32], function[PATH_MAX];
	int node = -2;
	snprintf(path, sizeof path, "/sys/class/infiniband/%s/../..", device);
	CHECK(realpath(path, function));
	snprintf(path, sizeof path, "%s/numa_node", function);
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%d", &node) == 1 && !fclose(file));
	CHECK(node == (access("/sys/devices/system/node/node0", F_OK) ? -1 : 0));
	snprintf(path, sizeof path, "/sys/bus/pci/devices/%s", basename(function));
	char *by_bus = realpath(path, NULL);
	CHECK(by_bus && !strcmp(by_bus, function));
	int directory = open(by_bus, O_DIRECTORY);
	printf("%s is %s, %lx:%lx\n", device, basename(function), number_in(openat(directory, "vendor", O_RDONLY)),
	       number_in(openat(directory, "infiniband/../device", O_RDONLY)));
}

int main(void)
{
	struct dirent **entries;
	int count = scandir("/sys/class/infiniband", &entries, is_visible, alphasort);
	for (int i = 0; i < count; i++) {
		CHECK(entries[i]->d_type == DT_LNK);
		show_pci_function(entries[i]->d_name);
	}

	glob_t found;
	CHECK(!glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found));
	printf("%zu ports, the last at %s\n", found.gl_pathc, found.gl_pathv[found.gl_pathc - 1]);

	/* In from a real directory, and out to one. */
	struct stat real, reached;
	CHECK(number_in(openat(open("/sys", O_DIRECTORY), "class/infiniband/mlx5_0/ports/1/state", O_RDONLY)) == 4);
	CHECK(!stat("/sys/class", &real) && !stat(PORT "/../../subsystem/..", &reached));
	CHECK(real.st_dev == reached.st_dev && real.st_ino == reached.st_ino);
	CHECK(open(PORT "/state/x", O_RDONLY) < 0 && errno == ENOTDIR);
	CHECK(open(PORT "/none/../state", O_RDONLY) < 0 && errno == ENOENT);

	char here[PATH_MAX];
	CHECK(!fchdir(open(PORT, O_DIRECTORY)) && !chdir("counters") && getcwd(here, sizeof here));
	printf("in %s\n", here);
	CHECK(open("new", O_CREAT | O_WRONLY, 0600) < 0);

	/* A monitor keeps its counters open. */
	const char *names[] = { "port_xmit_data", "port_rcv_data", "port_rcv_packets", "../hw_counters/rx_write_requests" };
	int counters[4];
	for (int i = 0; i < 4; i++)
		CHECK(number_in(counters[i] = open(names[i], O_RDONLY)) == 0);
	struct loopback link = open_loopback();
	memset(link.source, 0, BUFFER_BYTES);
	post_send(&link, IBV_WR_RDMA_WRITE, 4000, 0, NULL);
	complete(link.send_cq);
	for (int i = 0; i < 4; i++)
		printf("%s %ld\n", basename(names[i]), number_in(counters[i]));

	CHECK(number_in(open("../hw_counters/out_of_buffer", O_RDONLY)) == 0);
	post_send(&link, IBV_WR_SEND, 8, 0, NULL);
	CHECK(number_in(open("../hw_counters/out_of_buffer", O_RDONLY)) > 0);
	CHECK(number_in(open("../hw_counters/rnr_nak_retry_err", O_RDONLY)) > 0);
	CHECK(!ibv_modify_qp(link.sender, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE));
	CHECK(number_in(open("../hw_counters/req_cqe_flush_error", O_RDONLY)) == 1);
}
