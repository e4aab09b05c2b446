# Bunny with automatic recovery, which is its default, and confirms. Argument: publish or work.

require "bunny"
require "socket"

def ask(line)
  TCPSocket.open("127.0.0.1", ENV.fetch("DESK_PORT")) do |desk|
    desk.puts "#{ENV.fetch("NAME")} #{line}"
    desk.read
  end
end

recovering = false
outcomes = Queue.new
connection = Bunny.new(
  ENV.fetch("BROKER_URL"),
  recovery_attempt_started: lambda {
    recovering = true
    outcomes << :lost
  },
  recovery_completed: -> { recovering = false }
).start
channel = connection.create_channel
queue = channel.queue("jobs", durable: true)

if ARGV[0] == "work"
  channel.prefetch(Integer(ENV.fetch("PREFETCH")))
  channel.on_uncaught_exception { |error, _| ask("error #{error.inspect}") }
  queue.subscribe(manual_ack: true) do |delivery, _, number|
    ask("start #{number}")
    ask("done #{number}")
    # Unlike ack, this leaves out a tag from before a recovery.
    channel.basic_ack(delivery.delivery_tag)
  end
  sleep
end

# wait_for_confirms sleeps through a recovery and gives up after 15 s, so its counts would depend on the machine's speed.
channel.confirm_select(->(_tag, _multiple, nack) { outcomes << (nack ? :nacked : :confirmed) })
loop do
  number, = ask("next").split
  outcomes.clear
  begin
    # The connection counts as open before its channels are back.
    raise "recovering" if recovering

    queue.publish(number, persistent: true)
    outcome = outcomes.pop
    raise outcome.to_s unless outcome == :confirmed
  rescue StandardError => e
    ask("failed #{e.inspect}")
  else
    ask("sent")
  end
end
