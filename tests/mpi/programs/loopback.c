/* Preloaded into mpirun, which listens on every interface even when told to use only one. */
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *address, socklen_t len)
{
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	if (address->sa_family == AF_INET) {
		v4 = *(const struct sockaddr_in *)address;
		v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
		address = (struct sockaddr *)&v4;
	} else if (address->sa_family == AF_INET6) {
		v6 = *(const struct sockaddr_in6 *)address;
		v6.sin6_addr = in6addr_loopback;
		address = (struct sockaddr *)&v6;
	}
	return syscall(SYS_bind, socket, address, len);
}
