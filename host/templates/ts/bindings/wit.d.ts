// Generated from the WIT. A module's default export is the host's side of an import.

declare module "amqplug:plugin/log@0.1.0" {
  export type Level = "debug" | "info" | "warn" | "error";
  export interface Functions {
    write(level: Level, text: string): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/metrics@0.1.0" {
  export type Label = { name: string; value: string };
  export interface Functions {
    /** Adds to a counter. */
    count(name: string, labels: Array<Label>, by: bigint): void;
    /** Sets a gauge. */
    gauge(name: string, labels: Array<Label>, value: number): void;
    /** Adds a value to a histogram. `bounds` are the rising upper ends of its buckets, 32 at most. */
    observe(name: string, labels: Array<Label>, bounds: Array<number>, value: number): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/clock@0.1.0" {
  export interface Functions {
    /** Microseconds since some fixed moment, the same for all workers. It never goes back. */
    monotonicMicros(): bigint;
    /** Milliseconds since 1970. */
    unixMillis(): bigint;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/random@0.1.0" {
  export interface Functions {
    /** Not for keys or secrets. */
    next(): bigint;
    /** From the operating system, fit for keys and nonces. More than 64 KiB is a fault. */
    secureBytes(count: number): Uint8Array;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/names@0.1.0" {
  export type Kind = "queue" | "exchange" | "routing-key";
  /** Two names, or two patterns in which one `*` stands for the same text. The empty name of a queue or exchange is never mapped, and one that starts with `amq.` only by a rule that does too. */
  export type Rule = { kind: Kind; client: string; broker: string };
  export interface Functions {
    /** The first rule that matches counts; there can be 256. A later plugin's apply to what these give. */
    mapNames(rules: Array<Rule>): void;
    useVhost(vhost: string): void;
    /** Nobody else checks the client's own password then. */
    useLogin(user: string, password: Uint8Array): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/passwords@0.1.0" {
  export interface Functions {
    /** The client's, during `clients.login`. */
    password(): Uint8Array | null;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/subscription@0.1.0" {
  export interface Functions {
    /** Call it during `lifecycle.configure`, once for each of up to 64 routes. A plugin that adds none is shown every publish. In both names `*` stands for any text, dots included.  They are compared with the message's `exchange` and `routing-key` as the plugin would be shown them. Keys in `CC` and `BCC` headers do not count. */
    addRoute(exchange: string, routingKey: string): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/types@0.1.0" {
  /** Names a client connection. It is never reused while the proxy runs. */
  export type ClientId = bigint;
  /** A span of time in milliseconds. */
  export type Millis = bigint;
  /** An AMQP reply code with its text. The host cuts the text to 255 bytes. */
  export type Reply = { code: number; text: string };
  /** A value in a field table. */
  export type Value = { tag: "void" } | { tag: "boolean"; val: boolean } | { tag: "integer"; val: bigint } | { tag: "real"; val: number } | { tag: "text"; val: string } | { tag: "bytes"; val: Uint8Array } | { tag: "timestamp"; val: bigint } | { tag: "raw"; val: Uint8Array };
  /** One entry of a field table. Here and in all other strings, bytes that are not UTF-8 are shown as U+FFFD; the wire keeps the original bytes of whatever a plugin leaves alone. */
  export type Field = { name: string; value: Value };
  /** Who a client is. Only `passwords` gives its password. */
  export type Client = { id: ClientId; user: string; vhost: string; address: string; port: number; tls: boolean; properties: Array<Field> };
  /** Names a consumer the way its client does. */
  export type ConsumerRef = { client: ClientId; channel: number; tag: string };
  /** Which way a frame or message travels. */
  export type Direction = "to-broker" | "to-client";
  export interface Functions {
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/batch-verdicts@0.1.0" {
  export type Field = import("amqplug:plugin/types@0.1.0").Field;
  export interface Functions {
    /** The verdict `forward`. */
    forward(): boolean;
    /** The verdict `change`, with only these two fields set. */
    editHeaders(setHeaders: Array<Field>, removeHeaders: Array<string>): boolean;
    /** The same verdict as on the publish before, in this call. */
    repeat(): boolean;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/calls@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Field = import("amqplug:plugin/types@0.1.0").Field;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  /** It comes back with the result. */
  export type Context = { client: ClientId; ticket: bigint; note: Uint8Array; timeout: Millis };
  /** As in `messages`. */
  export type Properties = { contentType?: string | null; contentEncoding?: string | null; deliveryMode?: number | null; priority?: number | null; correlationId?: string | null; replyTo?: string | null; expiration?: string | null; messageId?: string | null; timestamp?: bigint | null; kind?: string | null; userId?: string | null; appId?: string | null };
  export type Disposition = "ack" | "requeue" | "discard";
  export type Declared = { queue: string; messages: number; consumers: number };
  export type Fetched = { receipt: bigint; exchange: string; routingKey: string; redelivered: boolean; properties: Properties; headers: Array<Field>; body: Uint8Array };
  export type Header = { name: string; value: string };
  export type Response = { status: number; headers: Array<Header>; body: Uint8Array };
  export type Failure = { tag: "refused"; val: Reply } | { tag: "nacked" } | { tag: "returned" } | { tag: "timed-out" } | { tag: "unreachable"; val: string } | { tag: "busy" } | { tag: "shadow" };
  export type CallResult = { tag: "done" } | { tag: "declared"; val: Declared } | { tag: "fetched"; val: Fetched } | { tag: "empty" } | { tag: "responded"; val: Response } | { tag: "failed"; val: Failure };
  export interface Functions {
    /** Starts a timer for the context's `timeout`. */
    wait(context: Context): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/results@0.1.0" {
  export type CallResult = import("amqplug:plugin/calls@0.1.0").CallResult;
  export type Context = import("amqplug:plugin/calls@0.1.0").Context;
  export interface Functions {
    /** Called on the worker that made the call. The current client is the context's, even if it has gone. */
    onResult(context: Context, outcome: CallResult): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/broker@0.1.0" {
  export type Field = import("amqplug:plugin/types@0.1.0").Field;
  export type Context = import("amqplug:plugin/calls@0.1.0").Context;
  export type Disposition = import("amqplug:plugin/calls@0.1.0").Disposition;
  export type Properties = import("amqplug:plugin/calls@0.1.0").Properties;
  export type Publication = { exchange: string; routingKey: string; mandatory: boolean; copy: boolean; properties?: Properties | null; setHeaders: Array<Field>; removeHeaders: Array<string>; body?: Uint8Array | null };
  export type Exchange = { name: string; kind: string; passive: boolean; durable: boolean; autoDelete: boolean; internal: boolean; arguments: Array<Field> };
  export type Queue = { name: string; passive: boolean; durable: boolean; autoDelete: boolean; arguments: Array<Field> };
  export type Binding = { destination: string; source: string; routingKey: string; arguments: Array<Field> };
  export interface Functions {
    /** Its result is the broker's confirm. */
    publish(context: Context, message: Publication): void;
    declareExchange(context: Context, exchange: Exchange): void;
    declareQueue(context: Context, queue: Queue): void;
    bindQueue(context: Context, binding: Binding): void;
    bindExchange(context: Context, binding: Binding): void;
    get(context: Context, queue: string): void;
    /** It is done once it has been passed on. The context names the client of the get. */
    settle(context: Context, receipt: bigint, disposition: Disposition): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/http@0.1.0" {
  export type Context = import("amqplug:plugin/calls@0.1.0").Context;
  export type Header = import("amqplug:plugin/calls@0.1.0").Header;
  export type Request = { method: string; url: string; headers: Array<Header>; body: Uint8Array };
  export interface Functions {
    send(context: Context, request: Request): void;
    /** Says why `send` would not take this URL, so that `configure` can refuse it. */
    checkUrl(url: string): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/hashes@0.1.0" {
  export type Context = import("amqplug:plugin/calls@0.1.0").Context;
  export interface Functions {
    /** Its result is `done` if they match, and otherwise `refused`. A hash that `check-hash` would not take gives `unreachable`. It is made in shadow mode too, and its timeout is a minute at most. */
    verify(context: Context, password: Uint8Array, hash: string): void;
    /** Says why a hash cannot be used. The text does not quote it. */
    checkHash(hash: string): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/lifecycle@0.1.0" {
  export type Direction = import("amqplug:plugin/types@0.1.0").Direction;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  /** Selects method frames by their AMQP numbers. 0 matches any class or any method. */
  export type MethodFilter = { direction: Direction; classId: number; methodId: number };
  /** Which parts of a message to copy into the plugin, beyond its route and size. */
  export type MessageParts = { properties: boolean; body: boolean };
  /** The events that a plugin wants. Nothing else enters it. Subscribing to an interface that the plugin does not export is an error at load. */
  export type Subscriptions = { clients: boolean; methods: Array<MethodFilter>; publishes?: MessageParts | null; deliveries?: MessageParts | null; closes: boolean; cancels: boolean; links: boolean; tickEvery?: Millis | null };
  export interface Functions {
    /** Called first on every instance, and again on the one that replaces it after a fault. `settings` is the plugin's `config` table as a JSON object. An error stops the load and is shown to the operator. */
    configure(settings: string): Subscriptions;
    /** Called on each worker at the subscribed interval. The paged `views` work only here. */
    tick(): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/clients@0.1.0" {
  export type Client = import("amqplug:plugin/types@0.1.0").Client;
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  export type LoginVerdict = { tag: "allow" } | { tag: "delay"; val: Millis } | { tag: "refuse"; val: Reply } | { tag: "route"; val: string };
  export interface Functions {
    /** A client sent connection.open. The broker has not checked its password yet. */
    login(client: Client): LoginVerdict;
    /** A client that reached `login` has left, or was refused. */
    gone(client: ClientId): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/frames@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Direction = import("amqplug:plugin/types@0.1.0").Direction;
  export type Field = import("amqplug:plugin/types@0.1.0").Field;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  export type ExchangeDeclare = { exchange: string; kind: string; passive: boolean; durable: boolean; autoDelete: boolean; internal: boolean; arguments: Array<Field> };
  export type ExchangeDelete = { exchange: string; ifUnused: boolean };
  export type QueueDeclare = { queue: string; passive: boolean; durable: boolean; exclusive: boolean; autoDelete: boolean; arguments: Array<Field> };
  export type QueueDeclareOk = { queue: string; messages: number; consumers: number };
  export type QueueDelete = { queue: string; ifUnused: boolean; ifEmpty: boolean };
  /** A binding from the exchange `source` to the queue or exchange `destination`. */
  export type Binding = { destination: string; source: string; routingKey: string; arguments: Array<Field> };
  export type Qos = { prefetch: number; global: boolean };
  export type Consume = { queue: string; tag: string; noAck: boolean; exclusive: boolean; arguments: Array<Field> };
  export type Get = { queue: string; noAck: boolean };
  export type Publish = { exchange: string; routingKey: string; mandatory: boolean };
  export type Returned = { reply: Reply; exchange: string; routingKey: string };
  export type Deliver = { consumerTag: string; deliveryTag: bigint; redelivered: boolean; exchange: string; routingKey: string };
  /** Toward the broker it settles deliveries; toward the client it confirms publishes. */
  export type Settlement = { deliveryTag: bigint; multiple: boolean; requeue: boolean };
  /** The usual methods, decoded. An empty queue name that stands for the channel's last declared queue has been filled in. */
  export type Method = { tag: "exchange-declare"; val: ExchangeDeclare } | { tag: "exchange-delete"; val: ExchangeDelete } | { tag: "exchange-bind"; val: Binding } | { tag: "exchange-unbind"; val: Binding } | { tag: "queue-declare"; val: QueueDeclare } | { tag: "queue-declare-ok"; val: QueueDeclareOk } | { tag: "queue-delete"; val: QueueDelete } | { tag: "queue-purge"; val: string } | { tag: "queue-bind"; val: Binding } | { tag: "queue-unbind"; val: Binding } | { tag: "basic-qos"; val: Qos } | { tag: "basic-consume"; val: Consume } | { tag: "basic-cancel"; val: string } | { tag: "basic-get"; val: Get } | { tag: "basic-publish"; val: Publish } | { tag: "basic-return"; val: Returned } | { tag: "basic-deliver"; val: Deliver } | { tag: "basic-ack"; val: Settlement } | { tag: "basic-nack"; val: Settlement } | { tag: "basic-reject"; val: Settlement } | { tag: "raw"; val: Uint8Array };
  export type MethodEvent = { client: ClientId; channel: number; direction: Direction; classId: number; methodId: number; prefetch: number; method: Method };
  export type MethodVerdict = { tag: "forward" } | { tag: "replace"; val: Method } | { tag: "refuse"; val: Reply };
  export interface Functions {
    onMethod(event: MethodEvent): MethodVerdict;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/messages@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Field = import("amqplug:plugin/types@0.1.0").Field;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  /** The basic properties, other than the headers. Their strings hold 255 bytes at most. */
  export type Properties = { contentType?: string | null; contentEncoding?: string | null; deliveryMode?: number | null; priority?: number | null; correlationId?: string | null; replyTo?: string | null; expiration?: string | null; messageId?: string | null; timestamp?: bigint | null; kind?: string | null; userId?: string | null; appId?: string | null };
  export type Metadata = { properties: Properties; headers: Array<Field> };
  export type Message = { client: ClientId; channel: number; exchange: string; routingKey: string; size: bigint; metadata?: Metadata | null; body?: Uint8Array | null };
  /** How a message reached its client. */
  export type Delivery = { queue: string; consumerTag?: string | null; deliveryTag: bigint; redelivered: boolean; noAck: boolean };
  /** Edits to a message. What is absent stays as it was, byte for byte. */
  export type Change = { exchange?: string | null; routingKey?: string | null; properties?: Properties | null; setHeaders: Array<Field>; removeHeaders: Array<string>; body?: Uint8Array | null };
  export type Rejection = { reply: Reply; requeue: boolean };
  export type MessageVerdict = { tag: "forward" } | { tag: "change"; val: Change } | { tag: "reject"; val: Rejection } | { tag: "hold"; val: Millis };
  export interface Functions {
    onPublish(message: Message): MessageVerdict;
    onDelivery(message: Message, delivery: Delivery): MessageVerdict;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/batches@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type MessageVerdict = import("amqplug:plugin/messages@0.1.0").MessageVerdict;
  export interface Functions {
    /** Called in place of `on-publish` for publishes of one channel, in their order, if the plugin subscribed to neither properties nor body. `routes` is a row of names that each end with U+0000: an exchange, a routing key, the next exchange, and so on. `counts` says for each route how many publishes in a row have it. `sizes` has the length of each publish's body.  Judge the publishes in order. After each, offer its verdict to `batch-verdicts`, and go on if that returns true. Otherwise return the verdict from here. The publishes after that one come again in a later call. */
    onPublishes(client: ClientId, channel: number, routes: string, counts: Uint8Array, sizes: Array<number>): MessageVerdict;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/screening@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  /** An exchange's name and a routing key. They come as numbers because each string of a call costs a further call, to the guest's allocator. */
  export type PackedRoute = { exchangeLength: number; routingKeyLength: number; words: [bigint, bigint, bigint, bigint, bigint, bigint, bigint, bigint, bigint, bigint, bigint] };
  export interface Functions {
    /** Called in place of `on-publish` if the plugin subscribed to neither properties nor body, and the route fits in 88 bytes. True is the verdict `forward`. After false, the next call is `on-publish` for this message. */
    screenPublish(client: ClientId, channel: number, route: PackedRoute, size: bigint): boolean;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/channels@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type ConsumerRef = import("amqplug:plugin/types@0.1.0").ConsumerRef;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  export type CloseOrigin = "client" | "broker" | "client-gone" | "plugin";
  /** Where the channel stood before this close. */
  export type ChannelState = "open" | "closing" | "closed" | "never-opened";
  export type CloseEvent = { client: ClientId; channel: number; origin: CloseOrigin; state: ChannelState; reply: Reply };
  /** The first close of an open channel always takes effect, and no verdict sends the broker a second one. The verdict decides what becomes of a client's channel.close that repeats its own, or names a channel that is not open. */
  export type CloseVerdict = "forward" | "suppress" | "answer";
  export type CancelEvent = { consumer: ConsumerRef; queue: string };
  export type CancelVerdict = { tag: "forward" } | { tag: "hold"; val: Millis };
  export interface Functions {
    onClose(event: CloseEvent): CloseVerdict;
    /** The broker cancelled a consumer, usually because its queue was deleted. */
    onCancel(event: CancelEvent): CancelVerdict;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/links@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  export type Cause = { tag: "closed"; val: Reply } | { tag: "dropped"; val: string } | { tag: "silent" } | { tag: "drained" };
  /** What one client had in flight on a lost link. */
  export type Exposure = { client: ClientId; unconfirmed: bigint; awaitingConfirm: bigint; unacked: bigint; consumers: number; transactions: number; held: boolean };
  export type Loss = { upstream: string; user: string; vhost: string; cause: Cause; clients: Array<Exposure> };
  /** When and where to dial next. */
  export type DialPlan = { after: Millis; prefer?: string | null };
  export type Recovery = { hold: Array<ClientId>; giveUpAfter: Millis; dial: DialPlan };
  export type DialFailure = { upstream: string; candidates: Array<string>; user?: string | null; vhost?: string | null; cause: Cause; attempt: number; held: number };
  export type DialVerdict = { tag: "pass" } | { tag: "retry"; val: DialPlan } | { tag: "give-up" };
  export type Restoration = { client: ClientId; pause: Millis; consumers: number; consumersLost: number };
  export interface Functions {
    /** A link with clients on it is gone, or a client needs one and no broker answers. It is called once for each loss. None leaves the decision to the next plugin. */
    lost(loss: Loss): Recovery | null;
    /** A dial failed while held clients were waiting. */
    dialFailed(failure: DialFailure): DialVerdict;
    /** A held client is working again. */
    restored(restoration: Restoration): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/headers@0.1.0" {
  export type Value = import("amqplug:plugin/types@0.1.0").Value;
  export interface Functions {
    /** The first header of this name in the publish or delivery that is being judged, with the changes of earlier plugins. None if it has no such header, and during any other event. */
    get(name: string): Value | null;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/store@0.1.0" {
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type StoreError = "full" | "not-a-number";
  export interface Functions {
    get(key: string): Uint8Array | null;
    /** With a `lifetime`, here and below, the entry expires that long after this write. */
    set(key: string, value: Uint8Array, lifetime: Millis | null): void;
    delete(key: string): void;
    /** Writes `value` only if the entry is `expected`, where none means absent. Says whether it did. */
    compareAndSet(key: string, expected: Uint8Array | null, value: Uint8Array, lifetime: Millis | null): boolean;
    /** Adds to a little-endian s64 that starts at 0 and saturates. Returns the sum. */
    add(key: string, amount: bigint, lifetime: Millis | null): bigint;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/views@0.1.0" {
  export type Client = import("amqplug:plugin/types@0.1.0").Client;
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type ConsumerRef = import("amqplug:plugin/types@0.1.0").ConsumerRef;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type ConsumerState = "active" | "waiting" | "held" | "ending";
  export type Consumer = { id: bigint; handle: ConsumerRef; queue: string; state: ConsumerState; prefetch: number; noAck: boolean; unacked: bigint; settled: bigint; stalledFor: Millis; stream: boolean; autoDelete: boolean; exclusive: boolean; transactional: boolean; cancelNotify: boolean; notReading: boolean };
  export type ConsumerQuery = { after: bigint; limit: number; stalledFor?: Millis | null; state?: ConsumerState | null };
  /** A consumer, or whatever else holds deliveries. */
  export type Holder = { consumer: Consumer; consuming: boolean; timeout?: Millis | null; expires: boolean };
  export type ChannelMode = "plain" | "confirm" | "transaction";
  export interface Functions {
    /** During `tick`, any client of this worker. During other calls, the client of that event. */
    findClient(id: ClientId): Client | null;
    /** Up to `limit` clients, 256 at most, with ids above `after`, in order. Empty outside `tick`. */
    listClients(after: ClientId, limit: number): Array<Client>;
    /** Consumers in order of id. Empty outside `tick`. */
    listConsumers(query: ConsumerQuery): Array<Consumer>;
    /** Like `list-consumers`. One that has been stalled for its own `timeout` passes `stalled-for` too. */
    listHolders(query: ConsumerQuery): Array<Holder>;
    /** Whether this instance runs in shadow mode, where its verdicts and actions have no effect. The store outlives a change of mode, so what is written there must not count on them. */
    isShadow(): boolean;
    /** The vhost that a client of `find-client` is in at the broker, which `names` may have changed. During its login that is not settled yet. */
    brokerVhost(id: ClientId): string | null;
    /** Of the channel that the current publish or delivery is on. `plain` during any other event. */
    currentMode(): ChannelMode;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/actions@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type ConsumerRef = import("amqplug:plugin/types@0.1.0").ConsumerRef;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  export interface Functions {
    /** Cancels a consumer at the broker, requeues what it holds and sends its client basic.cancel. Its late acks are dropped. If the channel is transactional, or the client does not understand basic.cancel, the channel is closed with `reason` instead. It is also closed if only the deliveries' offsets say that the queue is a stream. */
    cancelConsumer(consumer: ConsumerRef, reason: Reply): void;
    /** Attaches a held consumer again if its queue exists now and a second later. Otherwise it stays held. */
    resubscribeConsumer(consumer: ConsumerRef): void;
    /** Sets the prefetch of the channel's later consumers. Asked for during a basic.consume event, it covers that consumer. */
    setPrefetch(client: ClientId, channel: number, prefetch: number): void;
    closeChannel(client: ClientId, channel: number, reason: Reply): void;
    closeClient(client: ClientId, reason: Reply): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/outages@0.1.0" {
  export type Client = import("amqplug:plugin/types@0.1.0").Client;
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  export type Reply = import("amqplug:plugin/types@0.1.0").Reply;
  /** What the host keeps for a client. With no opinion, it keeps none of this. */
  export type Terms = { resendConfirmed: boolean; resendUnconfirmed: boolean; reattach: boolean; redeclareDurable: boolean };
  /** What a client has of one queue. */
  export type Holding = { queue: string; deliveries: bigint; exclusive: boolean; autoDelete: boolean; singleActiveConsumer: boolean };
  export type Stake = { planned: boolean; holdings: Array<Holding>; uncopiedConfirmed: bigint; uncopiedUnconfirmed: bigint; untrackedDeliveries: bigint; unrepeatable: bigint; unrecordedTopology: boolean; requestAge?: Millis | null };
  export type Gone = { holdings: Array<Holding>; waited: Millis; idleFor: Millis };
  export type Item = "exchange" | "queue" | "binding" | "consumer";
  export type Refusal = { item: Item; name: string; reply: Reply; waited: Millis };
  export type Setback = { tag: "link-lost"; val: Stake } | { tag: "deliveries-gone"; val: Gone } | { tag: "refused"; val: Refusal };
  export type SetbackVerdict = { tag: "pass" } | { tag: "keep" } | { tag: "tell" } | { tag: "wait"; val: Millis };
  export interface Functions {
    /** Called when a client first declares, publishes or is sent a delivery, and again after a swap or a reload. */
    chooseTerms(client: Client): Terms | null;
    onSetback(client: Client, setback: Setback): SetbackVerdict;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/verdicts@0.1.0" {
  export type Millis = import("amqplug:plugin/types@0.1.0").Millis;
  /** Names a deferred event, on the worker that has it. It is never 0, and never used again. */
  export type Ticket = bigint;
  export interface Functions {
    /** Takes the event over. A publish is confirmed and goes no further. A delivery is acked and not shown. A declare, bind, unbind, purge, delete, qos or get is answered as if it had found nothing. */
    absorb(): void;
    /** Puts off the verdict on a login, a message, a settlement, a consume or a request that could be absorbed. What follows on its channel in that direction waits. If the ticket is not resumed within `timeout`, or the host's `limits.max_hold`, that is a fault. */
    defer(timeout: Millis): Ticket;
    /** Has the ticket's event offered to this plugin again, which may defer it 64 times in all. It does nothing if the ticket is over. */
    resume(ticket: Ticket, note: Uint8Array): void;
    /** The note of `resume`, if the current event is being offered again. */
    resumed(): Uint8Array | null;
    /** Has `outcomes` called for the current publish or delivery. With `keep`, the host holds a copy of the message until then, for `broker.publish`. */
    mark(note: Uint8Array, keep: boolean): void;
  }
  const host: Functions;
  export default host;
}

declare module "amqplug:plugin/outcomes@0.1.0" {
  export type ClientId = import("amqplug:plugin/types@0.1.0").ClientId;
  export type Disposition = import("amqplug:plugin/calls@0.1.0").Disposition;
  export type Settlement = { client: ClientId; channel: number; note: Uint8Array; disposition: Disposition; transactional: boolean };
  export type Outcome = "confirmed" | "nacked" | "returned" | "sent" | "acked" | "requeued" | "discarded" | "absorbed" | "rejected" | "lost" | "busy";
  export type Report = { client: ClientId; note: Uint8Array; outcome: Outcome; elapsedMicros: bigint };
  export interface Functions {
    /** A client settles a marked delivery. Returns what the broker is to be told. After a fault the client's word stands, and so does an ack on a stream. */
    onSettlement(settlement: Settlement): Disposition;
    /** Called once for each mark, unless the plugin is set aside for its faults then. */
    onOutcome(report: Report): void;
  }
  const host: Functions;
  export default host;
}
