"""Post to a webhook whenever a version is rejected or held, or a batch has drifted.

With PREFECT_API_URL set as `crossframe serve` prints it, and the address in ALERT_WEBHOOK:

    python examples/alert_automation.py
"""

import os

from prefect.automations import Automation, EventTrigger, SendNotification
from prefect.blocks.notifications import CustomWebhookNotificationBlock

from crossframe import flows

# Any notification block serves in its place: Slack, Teams, e-mail or PagerDuty.
webhook = CustomWebhookNotificationBlock(
    name="crossframe",
    url="{{address}}",
    secrets={"address": os.environ["ALERT_WEBHOOK"]},
    json_data={"text": "{{subject}}: {{body}}"},
)
Automation(
    name="crossframe-alerts",
    trigger=EventTrigger(
        expect={
            "crossframe.plan.rejected",
            "crossframe.plan.held",
            "crossframe.plan.degraded",
            "crossframe.data.drifted",
        },
        match=flows.get_event_match(),  # Every plan in the stores that are served now.
    ),
    actions=[
        SendNotification(
            block_document_id=webhook.save("crossframe-alerts", overwrite=True),
            subject="{{ event.event }} for {{ event.payload.name }}@{{ event.payload.version }}",
            body="{{ event.payload.reason }}",
        )
    ],
).create()
