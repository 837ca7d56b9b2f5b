"""Runs Home Assistant with only its MQTT integration, and prints each state that it takes.

.venv-home-assistant/bin/python home_assistant.py FOLDER BROKER_PORT HTTP_PORT
"""

import asyncio
import json
import logging
import sys

from homeassistant import auth, bootstrap, config_entries, core, loader
from homeassistant.setup import async_setup_component


def show(event):
    if state := event.data["new_state"]:
        print(json.dumps(state.as_dict(), default=str), flush=True)
    else:
        print(json.dumps({"entity_id": event.data["entity_id"], "state": None}), flush=True)


async def main(folder, broker_port, http_port):
    hass = core.HomeAssistant(folder)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    hass.auth = await auth.auth_manager_from_config(hass, [], [])
    http = {"server_host": "127.0.0.1", "server_port": int(http_port)}
    assert await async_setup_component(hass, "http", {"http": http})
    hass.bus.async_listen("state_changed", core.callback(show))
    flow = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
    broker = {"broker": "127.0.0.1", "port": int(broker_port)}
    assert (await hass.config_entries.flow.async_configure(flow["flow_id"], broker))["result"]
    await hass.async_start()
    print("started", flush=True)
    await asyncio.Event().wait()


logging.basicConfig(level=logging.WARNING)
logging.getLogger("homeassistant.setup").disabled = True  # Cameras need more packages.
asyncio.run(main(*sys.argv[1:]))
