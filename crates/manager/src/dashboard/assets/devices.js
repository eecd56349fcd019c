// A card for each device: its health, its tenants and its readings.

import { make, typed } from "./dom.js";
import { bytes, energy, number, percent, watts } from "./format.js";
import { absent, badge, bar, nodeLink, portion } from "./parts.js";

/** Each reading's field, how it is written, and the field of its limit. */
const READINGS = {
  Busy: ["gpu_busy", percent],
  "SM use": ["sm_use", percent],
  Occupancy: ["sm_occupancy", percent],
  Bandwidth: ["memory_bandwidth", percent],
  Memory: ["memory_used_bytes", bytes, "memory_total_bytes"],
  Power: ["power_watts", watts, "power_limit_watts"],
  Energy: ["energy_joules", energy],
  Temperature: ["temperature_celsius", (degrees) => `${number(degrees)} °C`],
  "Power throttle": ["power_throttled", percent],
  "Heat throttle": ["thermal_throttled", percent],
};
const OF_A_SLICE = ["SM use", "Occupancy", "Bandwidth", "Memory"];

const EXPLANATIONS = {
  spare: "Held back to replace a device that fails.",
  reserved: "An outside scheduler hands it out.",
  releasing: "Its node is clearing an ended lease.",
  offline: "Its node is not reporting.",
};

function readings(telemetry, names) {
  const reading = (name) => {
    const [field, write, limit] = READINGS[name];
    const of = telemetry[limit] != null && make("span", { class: "quiet" }, ` / ${write(telemetry[limit])}`);
    const value = telemetry[field] == null ? absent() : [write(telemetry[field]), of];
    return make("div", {}, make("dt", {}, name), make("dd", { "data-field": field }, value));
  };
  return make("dl", { class: "readings" }, names.map(reading));
}

function tenant(it) {
  const who = it.user == null ? make("span", { class: "quiet" }, "another user") : typed(it.user);
  const what = make("span", { class: "quiet" }, portion(it) ?? "whole device");
  return make("li", {}, make("div", { class: "line" }, who, what), it.telemetry && readings(it.telemetry, OF_A_SLICE));
}

function card(device) {
  const tenants = device.tenants.toSorted((a, b) => a.start - b.start);
  const explanation = EXPLANATIONS[device.state];
  return make(
    "article",
    { class: "device" },
    make("div", { class: "line" }, make("h3", { title: device.uuid }, nodeLink(device.node), `/${device.index}`), badge(device.state)),
    make("p", { class: "quiet" }, typed(device.model), ` · ${bytes(device.memory_bytes)}`),
    bar(tenants.map(({ fraction, user }) => ({ fraction, faint: user == null }))),
    device.failure && make("p", { class: "alert bad" }, typed(device.failure)),
    device.outside && make("p", { class: "alert warn" }, typed(device.outside)),
    device.warning && make("p", { class: "alert warn" }, device.warning),
    explanation && make("p", { class: "quiet" }, explanation),
    readings(device.telemetry, Object.keys(READINGS)),
    tenants.length > 0 && make("ul", { class: "tenants" }, tenants.map(tenant)),
  );
}

export const deviceCards = {
  title: "Devices",
  perPage: 12,
  words: (it) => [
    `${it.node}/${it.index}`,
    it.uuid,
    it.model,
    it.state,
    it.warning && "throttled",
    ...it.tenants.flatMap((tenant) => [tenant.user, tenant.lease, portion(tenant)]),
  ],
  draw: (devices) => make("div", { class: "cards" }, devices.map(card)),
};
