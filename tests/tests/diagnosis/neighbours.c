/* Links libmlx5, as perftest does, and asks it about each device. The second is made to look like a Connect-IB,
 * which libmlx5 knows and ferroce does not. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/mlx5dv.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Over netlink libibverbs would learn the kernel driver's id, and match providers by that. */
int socket(int domain, int type, int protocol)
{
	return domain == AF_NETLINK ? -1 : syscall(SYS_socket, domain, type, protocol);
}

int openat(int directory, const char *path, int flags, ...)
{
	static const char connect_ib[] = "pci:v000015B3d00001011sv000015B3sd00000000bc02sc07i00\n";
	int (*real)(int, const char *, int, ...) = dlsym(RTLD_NEXT, "openat");
	va_list rest;

	if (strstr(path, "mlx5_1/device/modalias")) {
		int file = memfd_create("modalias", MFD_CLOEXEC);
		return pwrite(file, connect_ib, strlen(connect_ib), 0) < 0 ? -1 : file;
	}
	va_start(rest, flags);
	mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
	va_end(rest);
	return real(directory, path, flags, mode);
}

int main(void)
{
	struct ibv_device **list = ibv_get_device_list(NULL);

	for (struct ibv_device **device = list; device && *device; device++) {
		struct ibv_context *context = ibv_open_device(*device);
		struct mlx5dv_context answer = { .flags = ~0ull };
		struct ibv_wc completion;
		struct ibv_cq *cq = context ? ibv_create_cq(context, 4, NULL, NULL, 0) : NULL;

		if (!cq || ibv_poll_cq(cq, 1, &completion) || mlx5dv_query_device(context, &answer))
			return 1;
		printf("%s: %s, %s\n", ibv_get_device_name(*device),
		       mlx5dv_is_supported(*device) ? "libmlx5's" : "not libmlx5's",
		       answer.flags ? "with its features" : "without its features");
	}
	return 0;
}
