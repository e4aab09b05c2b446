import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.MessageProperties;
import com.rabbitmq.client.Recoverable;
import com.rabbitmq.client.RecoveryListener;
import java.io.IOException;
import java.net.Socket;

/** RabbitMQ's Java client with automatic recovery, which is its default, and confirms. Argument: publish or work. */
public class WithJavaClient implements RecoveryListener {
    volatile boolean recovering;

    static String ask(String line) throws IOException {
        try (Socket desk = new Socket("127.0.0.1", Integer.parseInt(System.getenv("DESK_PORT")))) {
            desk.getOutputStream().write((System.getenv("NAME") + " " + line + "\n").getBytes());
            return new String(desk.getInputStream().readAllBytes());
        }
    }

    @Override
    public void handleRecoveryStarted(Recoverable connection) {
        recovering = true;
    }

    @Override
    public void handleRecovery(Recoverable connection) {
        recovering = false;
    }

    void publish(Channel channel) throws IOException {
        channel.confirmSelect();
        while (true) {
            String number = ask("next").split(" ")[0];
            try {
                // The channel takes publishes before its confirm mode and its queue are back.
                if (recovering) {
                    throw new IOException("recovering");
                }
                channel.basicPublish("", "jobs", MessageProperties.PERSISTENT_BASIC, number.getBytes());
                ask(channel.waitForConfirms() ? "sent" : "failed nacked");
            } catch (Exception error) {
                ask("failed " + error);
            }
        }
    }

    static void work(Channel channel) throws IOException {
        channel.basicQos(Integer.parseInt(System.getenv("PREFETCH")));
        channel.basicConsume("jobs", false, (tag, delivery) -> {
            String number = new String(delivery.getBody());
            ask("start " + number);
            ask("done " + number);
            try {
                channel.basicAck(delivery.getEnvelope().getDeliveryTag(), false);
            } catch (Exception error) {
                ask("error " + error);
            }
        }, tag -> ask("error the consumer was cancelled"));
    }

    public static void main(String[] arguments) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(System.getenv("BROKER_URL"));
        Connection connection = factory.newConnection();
        Channel channel = connection.createChannel();
        channel.queueDeclare("jobs", true, false, false, null);
        if (arguments[0].equals("work")) {
            work(channel);
            Thread.currentThread().join();
        }
        WithJavaClient publisher = new WithJavaClient();
        ((Recoverable) connection).addRecoveryListener(publisher);
        publisher.publish(channel);
    }
}
