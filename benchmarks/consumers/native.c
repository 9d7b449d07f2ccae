/* The least that rabbitmq-c needs: it reads each message whole, and acks it. */

#include <amqp.h>
#include <amqp_tcp_socket.h>
#include <stdio.h>
#include <stdlib.h>

static void require(int is_ok, const char *what) {
    if (!is_ok) {
        fprintf(stderr, "cannot %s\n", what);
        exit(1);
    }
}

static int is_normal(amqp_rpc_reply_t reply) { return reply.reply_type == AMQP_RESPONSE_NORMAL; }

int main(void) {
    char *url = getenv("BENCH_URL"), *queue = getenv("BENCH_QUEUE");
    char *prefetch = getenv("BENCH_PREFETCH");
    struct amqp_connection_info to;
    require(url && queue && prefetch && !amqp_parse_url(url, &to), "read the BENCH_ variables");

    amqp_connection_state_t connection = amqp_new_connection();
    require(!amqp_socket_open(amqp_tcp_socket_new(connection), to.host, to.port), "connect");
    require(is_normal(amqp_login(connection, "/", 0, AMQP_DEFAULT_FRAME_SIZE, 0,
                                 AMQP_SASL_METHOD_PLAIN, to.user, to.password)),
            "log in");
    amqp_channel_open(connection, 1);
    amqp_basic_qos(connection, 1, 0, atoi(prefetch), 0);
    amqp_basic_consume(connection, 1, amqp_cstring_bytes(queue), amqp_empty_bytes, 0, 0, 0,
                       amqp_empty_table);
    require(is_normal(amqp_get_rpc_reply(connection)), "subscribe");

    /* Like our worker, it acks half a prefetch at once, and whenever it has nothing to read. */
    int unacked = 0, acks_at_once = atoi(prefetch) / 2;
    for (;;) {
        amqp_envelope_t envelope;
        amqp_maybe_release_buffers(connection);
        require(is_normal(amqp_consume_message(connection, &envelope, NULL, 0)), "consume");
        int has_more = amqp_frames_enqueued(connection) || amqp_data_in_buffer(connection);
        if (++unacked >= acks_at_once || !has_more) {
            require(!amqp_basic_ack(connection, 1, envelope.delivery_tag, 1), "ack");
            unacked = 0;
        }
        amqp_destroy_envelope(&envelope);
    }
}
