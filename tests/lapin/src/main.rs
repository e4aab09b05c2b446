//! `lapin-scenarios URL SCENARIO NAME` plays one scenario, with NAME for its queue and exchanges.

use std::time::Duration;

use futures_lite::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer, ExchangeKind, Result};

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

#[tokio::main(worker_threads = 1)]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [url, scenario, name] = arguments.as_slice() else { panic!("usage: lapin-scenarios URL SCENARIO NAME") };
    let connection = Connection::connect(url, ConnectionProperties::default()).await?;
    let session = Session { channel: connection.create_channel().await?, name };
    session.declare().await?;
    match scenario.as_str() {
        "round-trip" => session.round_trip().await?,
        "confirms" => session.confirms().await?,
        "nack" => session.nack().await?,
        "transactions" => session.transactions().await?,
        "exchange-bindings" => session.exchange_bindings().await?,
        "consumer-cancel" => session.consumer_cancel(&connection).await?,
        "direct-reply-to" => session.direct_reply_to(url).await?,
        "blocked" => session.blocked(&connection).await?,
        other => panic!("no scenario {other}"),
    }
    session.delete().await?;
    session.channel.close(200, "done".into()).await?;
    connection.close(200, "done".into()).await?;
    println!("passed");
    Ok(())
}

struct Session<'a> {
    channel: Channel,
    name: &'a str,
}

impl Session<'_> {
    async fn round_trip(&self) -> Result<()> {
        let body: Vec<u8> = (0..400_000u32).map(|index| (index % 251) as u8).collect();
        let mut headers = FieldTable::default();
        headers.insert("attempt".into(), AMQPValue::LongLongInt(7));
        let properties = BasicProperties::default().with_headers(headers).with_message_id("first".into());
        self.publish_with("", self.name, &body, properties.clone()).await?;
        self.channel.basic_qos(1, BasicQosOptions::default()).await?;
        let delivery = next(&mut self.consume(self.name, false).await?).await?;
        assert!(delivery.data == body);
        assert_eq!(delivery.properties, properties);
        delivery.ack(BasicAckOptions::default()).await?;
        Ok(())
    }

    async fn confirms(&self) -> Result<()> {
        self.channel.confirm_select(ConfirmSelectOptions::default()).await?;
        for _ in 0..2 {
            assert_eq!(self.publish(b"fits").await?, Confirmation::Ack(None));
        }
        assert!(self.publish(b"too many").await?.is_nack());
        let unroutable = self.publish_with("amq.direct", self.name, b"lost", BasicProperties::default()).await?;
        let returned = unroutable.take_message().expect("a mandatory message comes back");
        assert_eq!((returned.reply_code, returned.delivery.data.as_slice()), (312, &b"lost"[..]));
        Ok(())
    }

    async fn nack(&self) -> Result<()> {
        self.publish(b"again").await?;
        let mut consumer = self.consume(self.name, false).await?;
        let first = next(&mut consumer).await?;
        first.nack(BasicNackOptions { requeue: true, multiple: false }).await?;
        let second = next(&mut consumer).await?;
        assert_eq!((first.redelivered, second.redelivered, second.delivery_tag), (false, true, 2));
        second.reject(BasicRejectOptions { requeue: false }).await?;
        assert_eq!(self.get().await?, None);
        Ok(())
    }

    async fn transactions(&self) -> Result<()> {
        self.channel.tx_select().await?;
        self.publish(b"undone").await?;
        self.channel.tx_rollback().await?;
        self.publish(b"done").await?;
        assert_eq!(self.get().await?, None);
        self.channel.tx_commit().await?;
        assert_eq!(self.get().await?, Some(b"done".to_vec()));
        Ok(())
    }

    async fn exchange_bindings(&self) -> Result<()> {
        let (channel, name, none) = (&self.channel, self.name, FieldTable::default);
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        channel.exchange_declare(name.into(), ExchangeKind::Fanout, Default::default(), none()).await?;
        channel.queue_bind(name.into(), name.into(), "".into(), Default::default(), none()).await?;
        channel.exchange_bind(name.into(), "amq.direct".into(), name.into(), Default::default(), none()).await?;
        self.publish_with("amq.direct", name, b"routed", BasicProperties::default()).await?;
        assert_eq!(self.get().await?, Some(b"routed".to_vec()));
        channel.exchange_unbind(name.into(), "amq.direct".into(), name.into(), Default::default(), none()).await?;
        let unbound = self.publish_with("amq.direct", name, b"lost", BasicProperties::default()).await?;
        assert!(unbound.take_message().is_some());
        channel.exchange_delete(name.into(), Default::default()).await
    }

    async fn consumer_cancel(&self, connection: &Connection) -> Result<()> {
        let mut ours = self.consume(self.name, false).await?;
        self.channel.basic_cancel(ours.tag(), BasicCancelOptions::default()).await?;
        assert!(ours.next().await.is_none());
        let mut brokers = self.consume(self.name, false).await?;
        Session { channel: connection.create_channel().await?, name: self.name }.delete().await?;
        assert!(brokers.next().await.is_none());
        Ok(())
    }

    async fn direct_reply_to(&self, url: &str) -> Result<()> {
        let mut replies = self.consume(REPLY_TO, true).await?;
        self.publish_with("", self.name, b"ping", BasicProperties::default().with_reply_to(REPLY_TO.into())).await?;
        let other = Connection::connect(url, ConnectionProperties::default()).await?;
        let server = Session { channel: other.create_channel().await?, name: self.name };
        let request = next(&mut server.consume(self.name, true).await?).await?;
        let address = request.properties.reply_to().clone().expect("the request has a reply address");
        server.channel.basic_publish("".into(), address, Default::default(), b"pong", Default::default()).await?;
        assert_eq!(next(&mut replies).await?.data, b"pong");
        other.close(200, "done".into()).await
    }

    /// The caller raises a memory alarm beforehand, and clears it on reading "blocked".
    async fn blocked(&self, connection: &Connection) -> Result<()> {
        self.publish(b"waits").await?;
        until(|| connection.status().blocked()).await;
        println!("blocked");
        until(|| !connection.status().blocked()).await;
        assert_eq!(next(&mut self.consume(self.name, true).await?).await?.data, b"waits");
        Ok(())
    }

    /// A queue that holds two messages and nacks a third.
    async fn declare(&self) -> Result<()> {
        let mut arguments = FieldTable::default();
        arguments.insert("x-max-length".into(), AMQPValue::LongInt(2));
        arguments.insert("x-overflow".into(), AMQPValue::LongString("reject-publish".into()));
        let options = QueueDeclareOptions { durable: true, ..Default::default() };
        self.channel.queue_declare(self.name.into(), options, arguments).await.map(drop)
    }

    async fn delete(&self) -> Result<()> {
        self.channel.queue_delete(self.name.into(), QueueDeleteOptions::default()).await.map(drop)
    }

    async fn publish(&self, body: &[u8]) -> Result<Confirmation> {
        self.publish_with("", self.name, body, BasicProperties::default()).await
    }

    async fn publish_with(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        with: BasicProperties,
    ) -> Result<Confirmation> {
        let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
        self.channel.basic_publish(exchange.into(), key.into(), mandatory, body, with).await?.await
    }

    async fn consume(&self, queue: &str, no_ack: bool) -> Result<Consumer> {
        let options = BasicConsumeOptions { no_ack, ..Default::default() };
        self.channel.basic_consume(queue.into(), "".into(), options, FieldTable::default()).await
    }

    async fn get(&self) -> Result<Option<Vec<u8>>> {
        let message = self.channel.basic_get(self.name.into(), BasicGetOptions { no_ack: true }).await?;
        Ok(message.map(|message| message.delivery.data))
    }
}

async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    consumer.next().await.expect("the consumer is still active")
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
