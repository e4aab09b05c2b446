// Lets the proxy show the filter many publishes in one call, which costs a third of a call for each.
import verdicts from "amqplug:plugin/batch-verdicts@0.1.0";

const { forward, editHeaders, repeat } = verdicts;
const { is } = Object;

/** The `batches` export that goes with a `messages` export. */
export function inBatches({ onPublish }) {
  return { onPublishes: (...batch) => judge(onPublish, ...batch) };
}

/** Returns the first verdict that the proxy does not take along the way. It never takes the last. */
function judge(onPublish, client, channel, routes, counts, sizes) {
  const names = routes.split("\0");
  let lastEdit = null;
  for (let route = 0, at = 0; ; route++) {
    const exchange = names[2 * route];
    const routingKey = names[2 * route + 1];
    for (const end = at + counts[route]; at < end; at++) {
      const size = BigInt(sizes[at]);
      const verdict = onPublish({ client, channel, exchange, routingKey, size, metadata: null, body: null });
      const change = verdict.val;
      if (verdict.tag === "forward") {
        if (!forward()) return verdict;
        lastEdit = null;
      } else if (verdict.tag !== "change") {
        return verdict;
      } else if ((change.exchange ?? change.routingKey ?? change.properties ?? change.body) != null) {
        return verdict;
      } else if (lastEdit !== null && isSame(lastEdit, change)) {
        if (!repeat()) return verdict;
      } else {
        if (!editHeaders(change.setHeaders, change.removeHeaders)) return verdict;
        // A copy, since a filter may use its objects again.
        lastEdit = [change.setHeaders.map(({ name, value }) => [name, value.tag, value.val]), [...change.removeHeaders]];
      }
    }
  }
}

function isSame(edit, { setHeaders, removeHeaders }) {
  const set = edit[0];
  const remove = edit[1];
  if (set.length !== setHeaders.length || remove.length !== removeHeaders.length) return false;
  for (let at = 0; at < set.length; at++) {
    const old = set[at];
    const { name, value } = setHeaders[at];
    if (old[0] !== name || old[1] !== value.tag || !is(old[2], value.val)) return false;
  }
  for (let at = 0; at < remove.length; at++) {
    if (remove[at] !== removeHeaders[at]) return false;
  }
  return true;
}
