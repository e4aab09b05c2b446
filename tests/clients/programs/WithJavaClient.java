import com.rabbitmq.client.AMQP.BasicProperties;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.atomic.AtomicInteger;

/** The round of tests/clients/test_libraries.py, with RabbitMQ's Java client. Arguments: URL NAME. */
public class WithJavaClient {
    static String name;
    static Connection server;
    static Connection client;

    static BlockingQueue<String> collect(Channel channel, String queue, boolean noAck) throws Exception {
        BlockingQueue<String> inbox = new LinkedBlockingQueue<>();
        channel.basicConsume(queue, noAck, (tag, delivery) -> {
            if (!noAck) {
                channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
            }
            inbox.add(new String(delivery.getBody()));
        }, tag -> {});
        return inbox;
    }

    /** Waits for some bodies, and returns them as JSON strings. */
    static List<String> take(BlockingQueue<String> inbox, int count) throws Exception {
        List<String> bodies = new ArrayList<>();
        while (bodies.size() < count) {
            bodies.add('"' + inbox.take() + '"');
        }
        return bodies;
    }

    static String work() throws Exception {
        Channel channel = client.createChannel();
        channel.queueDeclare(name, true, false, false, null);
        for (int n = 0; n < 10; n++) {
            channel.basicPublish("", name, null, ("plain " + n).getBytes());
        }
        AtomicInteger returned = new AtomicInteger();
        channel.addReturnListener(message -> returned.incrementAndGet());
        channel.confirmSelect();
        for (int n = 0; n < 10; n++) {
            BasicProperties properties = new BasicProperties.Builder().deliveryMode(2).headers(Map.of("n", n)).build();
            channel.basicPublish("", name, properties, ("confirmed " + n).getBytes());
        }
        channel.basicPublish("", name, null, "x".repeat(300_000).getBytes());
        channel.basicPublish("", name + ".nowhere", true, null, "lost".getBytes());
        channel.waitForConfirmsOrDie();
        Channel worker = server.createChannel();
        worker.basicQos(5);
        return "\"consumed\": " + take(collect(worker, name, false), 21) + ", \"returned\": " + returned;
    }

    static List<List<String>> fanout() throws Exception {
        Channel publisher = client.createChannel();
        publisher.exchangeDeclare(name, "fanout", false, true, null);
        List<BlockingQueue<String>> inboxes = new ArrayList<>();
        for (Connection connection : List.of(server, client)) {
            Channel channel = connection.createChannel();
            String queue = channel.queueDeclare().getQueue();
            channel.queueBind(queue, name, "");
            inboxes.add(collect(channel, queue, true));
        }
        for (int n = 0; n < 3; n++) {
            publisher.basicPublish(name, "", null, ("news " + n).getBytes());
        }
        return List.of(take(inboxes.get(0), 3), take(inboxes.get(1), 3));
    }

    static List<String> rpc() throws Exception {
        Channel service = server.createChannel();
        service.queueDeclare(name + ".rpc", false, true, false, null);
        service.basicConsume(name + ".rpc", true, (tag, request) -> {
            byte[] answer = new String(request.getBody()).toUpperCase().getBytes();
            service.basicPublish("", request.getProperties().getReplyTo(), null, answer);
        }, tag -> {});
        List<String> replies = new ArrayList<>();
        for (String body : List.of("queue", "direct")) {
            Channel channel = client.createChannel();
            String replyTo = body.equals("queue") ? channel.queueDeclare().getQueue() : "amq.rabbitmq.reply-to";
            BlockingQueue<String> inbox = collect(channel, replyTo, true);
            BasicProperties properties = new BasicProperties.Builder().replyTo(replyTo).build();
            channel.basicPublish("", name + ".rpc", properties, body.getBytes());
            replies.addAll(take(inbox, 1));
        }
        return replies;
    }

    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(arguments[0]);
        factory.setAutomaticRecoveryEnabled(false);
        name = arguments[1];
        try (Connection first = factory.newConnection(); Connection second = factory.newConnection()) {
            server = first;
            client = second;
            System.out.println("{" + work() + ", \"fanout\": " + fanout() + ", \"rpc\": " + rpc() + "}");
        }
    }
}
